"""The command line of the two training scripts, and of a user's own."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..configs import list_recipe_names
from ..training.finetuning.config import FinetuneConfig
from ..training.pretraining.config import PretrainConfig
from ..util.errors import UserError, require
from .arguments import read_flags

CONFIG_CLASSES = {"pretrain": PretrainConfig, "finetune": FinetuneConfig}
USAGES = {
    "pretrain": f"[--config {'|'.join(list_recipe_names())}|FILE] [--data PATH...] [--output DIR]",
    "finetune": "[--model DIR|NAME|scratch] [--config NAME|FILE] --task TASK --train FILE --output DIR",
}


def flags(command: str, arguments: Sequence[str] | None = None, config_class: type | None = None) -> dict[str, Any]:
    """Parse the flags of a training command.

    Args:
        command: "pretrain" or "finetune".
        arguments: The flags. Default: this program's command line.
        config_class: A dataclass that extends the command's config. Its fields become flags too.

    Returns:
        The given settings, as keywords for `inkmae.pretrain`, `inkmae.pretrain_config` or `inkmae.finetune`.
    """
    require(command in USAGES, f"the command is {command!r}. Choose pretrain or finetune.")
    usage = f"inkmae {command} {USAGES[command]} [settings]"
    return read_flags(config_class or CONFIG_CLASSES[command], sys.argv[1:] if arguments is None else arguments, usage)


def run_script(command: str, recipe: Callable[[Any], Any], config_class: type | None = None) -> None:
    """Run a training script: resolve the config from the command line, and call `recipe` with it.

    The log goes to standard output, and a user's mistake ends the program with one line and no traceback.

    Args:
        command: "pretrain" or "finetune".
        recipe: A function from the config to a `Run`.
        config_class: A dataclass that extends the command's config. Its fields become flags, and the run records them.
    """
    with report_to_console():
        run_training_command(command, sys.argv[1:], recipe, config_class)


def run_training_command(
    command: str, arguments: Sequence[str], recipe: Callable[[Any], Any], config_class: type | None = None
) -> None:
    """Parse `arguments`, resolve the config, and call `recipe`. torch is imported only after the parsing."""
    settings = flags(command, arguments, config_class)
    settings["config_class"] = config_class or CONFIG_CLASSES[command]
    from ..training.run import run_recipe

    if command == "pretrain":
        from ..training.pretraining.resolve import pretrain_config as resolve_config
    else:
        from ..training.finetuning.resolve import finetune_config as resolve_config
    run_recipe(recipe, resolve_config(**settings))


@contextmanager
def report_to_console() -> Iterator[None]:
    """Log to standard output, and exit with a one-line message on a `UserError` or an `OSError`."""
    log = logging.getLogger("inkmae")
    log.setLevel(logging.INFO)
    log.addHandler(logging.StreamHandler(sys.stdout))
    log.propagate = False
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
