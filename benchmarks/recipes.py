"""Compare the `tiny` config with `mpixel` and with no pretraining, by pretraining time on two CPU cores.

`tamil` is fine-tuned after pretraining on the multilingual corpus, and the other data sets after English. All
hyperparameters are selected on the dev set of `pos`. Only the final seeds of each method's longest run are scored on a
test set. Run the same command again to resume.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

from matplotlib.figure import Figure

from support.common import build_argument_parser, print_header, print_row
from support.experiments import DATASETS, ExperimentRunner, PretrainingRun, Settings, Trial


class Method(NamedTuple):
    """A pretraining config and its time budgets."""

    name: str
    config: str
    minutes: tuple[float, ...]  # ascending
    learning_rates: tuple[float, ...] = ()  # pretraining learning rates to search with the shortest budget


OUR_METHOD = Method("tiny", "tiny", (2.5, 10))  # its default learning rate was selected from three values
METHODS = OUR_METHOD, Method("mpixel", "mpixel", (10, 40), (0.00075, 0.0015, 0.003)), Method("scratch", "tiny", (0,))
FINETUNING_LRS = 0.005, 0.0025, 0.01, 0.02  # the first is the default
SEEDS = 1, 2, 3
PLOTTED_DATASETS = "pos", "parse"


@dataclass
class Comparison:
    """Plans the trials of all `METHODS`, and reports their results."""

    runner: ExperimentRunner

    def select_trial(self, method: Method, trials: list[Trial]) -> Trial:
        """Return a baseline's best trial on the dev set. Our method keeps the first, since users get the defaults."""
        return trials[0] if method is OUR_METHOD else max(trials, key=self.runner.get_score)

    def count_steps(self, method: Method, minutes: float) -> int:
        """Return the number of pretraining steps that take `minutes` on two CPU cores."""
        return round(minutes and minutes * self.runner.measure_steps_per_minute(method.config))

    def plan_pretraining_search(self, method: Method) -> list[Trial]:
        """Return one trial for each pretraining learning rate."""
        steps = self.count_steps(method, method.minutes[0])
        runs = (PretrainingRun(method.config, {"optim.lr": lr}, steps) for lr in method.learning_rates)
        return [Trial(run, "pos", {"optim.lr": FINETUNING_LRS[0]}) for run in runs]

    def plan_pretraining(self, method: Method, minutes: float, dataset: str = "pos") -> PretrainingRun:
        """Return the pretraining run that precedes fine-tuning on `dataset`, with the selected learning rate."""
        search = self.plan_pretraining_search(method)
        overrides = self.select_trial(method, search).pretraining.overrides if search else {}
        corpus = "multilingual" if dataset == "tamil" and minutes else "english"
        return PretrainingRun(method.config, overrides, self.count_steps(method, minutes), corpus)

    def plan_finetuning_search(self, method: Method) -> list[Trial]:
        """Return one trial for each fine-tuning learning rate."""
        run = self.plan_pretraining(method, method.minutes[-1])
        return [Trial(run, "pos", {"optim.lr": lr}) for lr in FINETUNING_LRS]

    def select_finetuning_overrides(self, method: Method) -> Settings:
        """Return the settings of the selected trial of the fine-tuning search."""
        return self.select_trial(method, self.plan_finetuning_search(method)).overrides

    def plan_test_trials(self, method: Method, dataset: str) -> list[Trial]:
        """Return one trial for each seed, after the longest pretraining run."""
        run = self.plan_pretraining(method, method.minutes[-1], dataset)
        return [Trial(run, dataset, self.select_finetuning_overrides(method), seed, test=True) for seed in SEEDS]

    def plan_curve(self, method: Method, dataset: str) -> list[list[Trial]]:
        """Return the trials for each time budget. All budgets but the longest use one seed."""
        overrides = self.select_finetuning_overrides(method)
        runs = (self.plan_pretraining(method, minutes) for minutes in method.minutes[:-1])
        return [*([Trial(run, dataset, overrides)] for run in runs), self.plan_test_trials(method, dataset)]

    def plan_reported_trials(self, method: Method) -> list[Trial]:
        """Return the trials of the test table and of the plot."""
        trials = [trial for dataset in DATASETS for trial in self.plan_test_trials(method, dataset)]
        return trials + [
            trial for name in PLOTTED_DATASETS for point in self.plan_curve(method, name) for trial in point
        ]

    def list_trials(self) -> Iterator[Trial]:
        """Yield each method's trials up to its first unfinished stage. Speeds are measured first, on idle cores."""
        for method in METHODS:
            self.count_steps(method, method.minutes[0])
        for method in METHODS:
            for plan_stage in (self.plan_pretraining_search, self.plan_finetuning_search, self.plan_reported_trials):
                yield from (trials := plan_stage(method))
                if any(trial.key not in self.runner.results for trial in trials):
                    break

    def print_report(self) -> None:
        """Print the test scores, and the dev scores of both searches."""
        get_score = self.runner.get_score
        print_header("Test sets", "Minutes", "Steps", *DATASETS, "Mean")
        for method in METHODS:
            scores = [[get_score(trial, "test") for trial in self.plan_test_trials(method, name)] for name in DATASETS]
            scores.append(list(map(fmean, zip(*scores, strict=True))))
            cells = (f"{fmean(seed_scores):.1f} ± {stdev(seed_scores):.1f}" for seed_scores in scores)
            print_row(method.name, method.minutes[-1], f"{self.count_steps(method, method.minutes[-1]):,}", *cells)
        print()
        print_header("Fine-tuning learning rate", *map(str, FINETUNING_LRS))
        for method in METHODS:
            print_row(method.name, *(f"{get_score(trial):.1f}" for trial in self.plan_finetuning_search(method)))
        print()
        print_header("Pretraining", "Minutes", "Learning rate", "Held-out loss", "pos")
        for method in METHODS:
            for lr, trial in zip(method.learning_rates, self.plan_pretraining_search(method), strict=True):
                loss = self.runner.results[trial.pretraining.key]["held_out_loss"]
                print_row(method.name, method.minutes[0], lr, f"{loss:.3f}", f"{get_score(trial):.1f}")

    def save_plot(self, path: Path) -> None:
        """Plot the dev scores against the pretraining time."""
        figure = Figure((8, 3.2), layout="constrained")
        ticks = sorted({minutes for method in METHODS for minutes in method.minutes if minutes})
        for axes, dataset in zip(figure.subplots(1, len(PLOTTED_DATASETS)), PLOTTED_DATASETS, strict=True):
            for method in METHODS:
                scores = [fmean(map(self.runner.get_score, point)) for point in self.plan_curve(method, dataset)]
                if method.minutes == (0,):
                    axes.axhline(scores[0], color="gray", linestyle="--", label=method.name)
                else:
                    axes.plot(method.minutes, scores, marker="o", label=method.name)
            axes.set(title=dataset, ylabel=f"{DATASETS[dataset].metric} on the dev set, %", xscale="log")
            axes.set_xticks(ticks, [f"{minutes:g}" for minutes in ticks])
            axes.minorticks_off()
            axes.spines[["top", "right"]].set_visible(False)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
        figure.supxlabel("Minutes of pretraining on two CPU cores", size="medium")
        figure.savefig(path, dpi=100)


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/recipes"))
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="number of concurrent runs")
    arguments = parser.parse_args()
    comparison = Comparison(ExperimentRunner(arguments.output, arguments.data))
    comparison.runner.run_trials(comparison.list_trials, arguments.jobs)
    comparison.print_report()
    comparison.save_plot(arguments.output / "curves.png")


if __name__ == "__main__":
    main()
