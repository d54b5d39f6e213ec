"""The fine-tuning recipe. `inkmae finetune` and `inkmae.finetune` call it too, and an edited copy runs as it is.

python main_finetune.py --model runs/tiny/model --task classify --train train.csv --test test.csv --output runs/tuned
"""

import torch

import inkmae


def finetune(config: inkmae.FinetuneConfig) -> inkmae.Run:
    """Read the data, and train once, or once for each of `config.seeds`."""
    splits = inkmae.read_splits(config)  # the examples, and the task with the labels that it found in them
    return inkmae.run_seeds(train_model, config, splits) if config.seeds else train_model(config, splits)


def train_model(config: inkmae.FinetuneConfig, splits: inkmae.Splits) -> inkmae.Run:
    """Fine-tune one model on `splits`, or resume its run."""
    torch.manual_seed(config.seed)
    base_model = inkmae.load_base_model(config, splits)
    config = inkmae.resolve_task_defaults(config, splits, base_model)  # pooling, pairs, case, noise and the metric
    model = inkmae.build_task_model(config, splits, base_model)
    dataset = inkmae.build_task_dataset(config, splits, model, base_model)  # it is its own collator
    config = inkmae.resolve_schedule(config, model, dataset)  # learning rates, batch size and steps
    if config.pairs == "apart":
        inkmae.calibrate_pair_model(model, dataset)

    loader = inkmae.PackedLoader([inkmae.Source("train", dataset, dataset)], dataset, config)
    optimizer = inkmae.build_optimizer(model, config)  # or any of torch.optim
    return inkmae.Trainer(config, model, optimizer, loader, [inkmae.BestModelCallback(model, splits, config)]).fit()


if __name__ == "__main__":
    inkmae.run_script("finetune", finetune)
