"""Fine-tuning once for each of several seeds."""

import logging
from collections.abc import Callable
from dataclasses import replace

from ...inference.predict import compute_mean_and_std
from .. import run_directory
from ..distributed.context import DistributedContext
from ..run import Run
from .callbacks import warn_if_at_baseline, write_metrics
from .config import FinetuneConfig
from .splits import Splits

log = logging.getLogger("inkmae")


def run_seeds(train: Callable[[FinetuneConfig, Splits], Run], config: FinetuneConfig, splits: Splits) -> Run:
    """Call `train` for each of `config.seeds`, with the output directory OUTPUT/seed-N.

    Args:
        train: Trains one run from its config and the splits.
        config: The config that the runs share.
        splits: The result of `read_splits`.

    Returns:
        A run with the model of the best dev score. Its metrics are the means, with standard deviations under "std".
    """
    context, directory = DistributedContext(config), config.output_directory
    metric = config.metric or splits.task.metric
    with run_directory.claim_directory(config, context, resolved=False):  # --overwrite deletes the runs of all seeds
        # Only a seed's run can refuse all changed settings, so an existing config.yaml is kept until one has accepted.
        context.run_on_main(lambda: (directory / "config.yaml").exists() or run_directory.record_run(config))
        runs = []
        for seed in config.seeds:
            output = str(directory / f"seed-{seed}")
            runs.append(train(replace(config, seed=seed, seeds=[], output=output, overwrite=False), splits))
            if len(runs) == 1:
                context.run_on_main(lambda: run_directory.record_run(config))
        means, stds = {}, {}
        for split in splits.evaluation:
            means[split], stds[split] = compute_mean_and_std([run.metrics[split] for run in runs])
            log.info("%s, all seeds: %s %.4f +- %.4f", split, metric, means[split][metric], stds[split][metric])
        metrics = means | {"std": stds, "baseline": runs[0].metrics["baseline"]}
        write_metrics(directory, metrics, context)
    if context.is_main:
        warn_if_at_baseline(splits, metric, metrics)
    best_run = max(runs, key=lambda run: splits.task.get_signed_score(metric, run.metrics["dev"][metric]))
    return Run(config, metrics, best_run.model_directory)
