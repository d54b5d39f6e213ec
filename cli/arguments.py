"""Parsing of command-line flags into settings with dotted names."""

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, get_args, get_origin

import jsonargparse

from ..util.errors import UserError
from ..util.parsing import HELP_HINT, build_parser, format_parser_error, get_setting_types, list_optional_strings

LEADING_FLAGS = "data", "model", "task", "train", "dev", "test", "text", "label", "output", "steps", "minutes", "epochs"
"""The flags that `--help` lists first."""


def read_flags(schema: type, arguments: Sequence[str], usage: str, takes_config: bool = True) -> dict[str, Any]:
    """Parse `arguments` into the settings that they set, by dotted name and without defaults.

    Args:
        schema: A dataclass, each of whose fields is a flag. It may be a user's subclass of a config.
        arguments: The command line after the command's name.
        usage: The usage line of `--help`.
        takes_config: Whether to accept `--config`, whose value is returned under the name `config`.
    """
    strings, flags = _split_string_flags(arguments, [*list_optional_strings(schema), *["config"] * takes_config])
    shows_help = "--help" in flags or "-h" in flags
    jsonargparse.set_parsing_settings(docstring_parse_attribute_docstrings=shows_help)  # reading them is slow
    # `dataclass` sets a missing docstring to the class's signature.
    docstrings = (base.__doc__ for base in schema.__mro__ if not (base.__doc__ or "").startswith(f"{base.__name__}("))
    description = f"{next(docstrings)}{' Values in the config override the defaults shown here.' * takes_config}"
    parser = build_parser(schema, LEADING_FLAGS, usage=usage, description=description)
    item_types = {
        f"--{name}": get_args(member)[0]
        for name, annotation in get_setting_types(schema).items()
        for member in (annotation, *get_args(annotation))  # a list, or a union with one
        if get_origin(member) is list
    }
    try:
        namespace = parser.parse_args(list(_join_list_values(flags, item_types)), defaults=False)
    except argparse.ArgumentError as error:
        raise UserError(format_parser_error(error)) from error
    except RecursionError:
        raise UserError(f"a flag's value is nested too deeply. {HELP_HINT}") from None
    return dict(namespace.items()) | strings


def _split_string_flags(arguments: Sequence[str], names: Sequence[str]) -> tuple[dict[str, str | None], list[str]]:
    """Return the verbatim values of the flags `names`, where only `null` means None, and the other arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in names:
        parser.add_argument(f"--{name}", default=argparse.SUPPRESS)
    try:
        namespace, remaining = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise UserError(f"{error}.") from error
    return {name: None if value == "null" else value for name, value in vars(namespace).items()}, remaining


def _join_list_values(arguments: Sequence[str], item_types: Mapping[str, type]) -> Iterator[str]:
    """Rewrite `--data a b`, as shell wildcards produce it, to jsonargparse's `--data=["a", "b"]`.

    Args:
        arguments: The command line. A repeated flag extends its list.
        item_types: The item type of each flag that takes a list.
    """
    remaining = list(arguments)
    items_by_flag = {}
    while remaining:
        argument = remaining.pop(0)
        flag, equals, attached = argument.partition("=")
        values = [attached] if equals else list(takewhile(lambda value: not value.startswith("--"), remaining))
        if flag not in item_types or not values or (item_types[flag] is not str and values[0].startswith("[")):
            yield argument
            continue
        del remaining[: 0 if equals else len(values)]
        items = items_by_flag[flag] = items_by_flag.get(flag, []) + values
        encoded = json.dumps(items, ensure_ascii=False) if item_types[flag] is str else f"[{', '.join(items)}]"
        yield f"{flag}={encoded}"
