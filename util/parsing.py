"""Parsing of settings with dotted names into a dataclass, with jsonargparse. Unknown names and wrong types raise."""

import argparse
import os
from collections.abc import Collection, Mapping
from dataclasses import asdict, fields, is_dataclass
from functools import cache
from typing import Any, cast, get_args, get_origin, get_type_hints

import jsonargparse

from .errors import UserError, require

HELP_HINT = "--help lists the settings."


def build_parser(schema: Any, leading_names: Collection[str] = (), **options: Any) -> jsonargparse.ArgumentParser:
    """Build a parser with a flag for each setting of the dataclass `schema`.

    Args:
        schema: The dataclass. A field that is itself a dataclass is a section, whose flags have dotted names.
        leading_names: The fields that `--help` lists first.
        **options: Arguments of `ArgumentParser`, such as `usage`.
    """
    parser = jsonargparse.ArgumentParser(exit_on_error=False, **options)
    names = {field.name for field in fields(schema)}
    leading = names.intersection(leading_names)
    for selected in filter(None, (leading, names - leading)):
        parser.add_class_arguments(schema, skip=set(names - selected), as_group=False)
    return parser


_get_cached_parser = cache(build_parser)


@cache
def get_setting_types(schema: Any) -> dict[str, Any]:
    """Return the annotation of each setting of the dataclass `schema` and of its sections, by dotted name."""
    types = {}
    for field in fields(schema):
        annotation = get_type_hints(schema)[field.name] if isinstance(field.type, str) else field.type
        if is_dataclass(annotation):
            types |= {f"{field.name}.{name}": inner for name, inner in get_setting_types(annotation).items()}
        else:
            types[field.name] = annotation
    return types


def list_optional_strings(schema: Any) -> list[str]:
    """Return the settings of type `str | None`. jsonargparse would parse their values as YAML, where `#` is null."""
    return [name for name, annotation in get_setting_types(schema).items() if annotation == str | None]


def normalize_settings(schema: Any, settings: Mapping[str, Any], origin: str | None = None) -> dict[str, Any]:
    """Return `settings` by dotted name and as plain Python values. A name that `schema` lacks raises `UserError`.

    Args:
        schema: The dataclass that defines the settings.
        settings: A section may be a dict, its dataclass or None. A list may be a tuple, a range or its only item.
        origin: The file that `settings` come from, for error messages.
    """
    types = get_setting_types(schema)
    prefix = f"{origin}: " if origin else ""
    flat = {}
    for name, value in settings.items():
        if not any(known.startswith(f"{name}.") for known in types):
            flat[name] = value
            continue
        section: Any = asdict(value) if is_dataclass(value) and not isinstance(value, type) else value
        require(isinstance(section, Mapping | None), f"{prefix}{name} is a section, and takes settings by their names.")
        flat |= {f"{name}.{inner}": member for inner, member in (section or {}).items()}
    for name in flat:
        require(name in types, f"{prefix}there is no setting {name}. {HELP_HINT}")
    return {name: _to_plain_value(value, types[name]) for name, value in flat.items()}


def _to_plain_value(value: Any, annotation: Any) -> Any:
    """Convert paths, NumPy values and sequences to the built-in types that jsonargparse accepts for `annotation`."""
    if get_origin(annotation) is list and value is not None:
        items = value if isinstance(value, list | tuple | range) else [value]
        return [_to_plain_value(item, get_args(annotation)[0]) for item in items]
    if isinstance(value, tuple) and any(get_origin(member) is list for member in get_args(annotation)):
        return list(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value).__module__ == "numpy":  # tested by name, so that --help does not import it
        value = cast(Any, value).tolist()
    return str(value) if type(value) is int and annotation in (str, str | None) else value


def build_settings[Settings](
    schema: type[Settings], settings: Mapping[str, Any], origin: str | None = None
) -> Settings:
    """Create the dataclass `schema` from `settings` by dotted name. Errors name `origin`, the settings' file."""
    parser = _get_cached_parser(schema)
    verbatim = {
        name: settings[name]
        for name in list_optional_strings(schema)
        if isinstance(settings.get(name), str) and settings[name] != "null"
    }
    try:
        namespace = parser.parse_object({name: value for name, value in settings.items() if name not in verbatim})
    except argparse.ArgumentError as error:
        message = format_parser_error(error)
        raise UserError(f"{origin}: {message}" if origin else message) from error
    for name, value in verbatim.items():
        namespace[name] = value
    return schema(**vars(parser.instantiate(namespace)))


def format_parser_error(error: Exception) -> str:
    """Return the multi-line message of a jsonargparse error as one line."""
    lines = [line.strip() for line in str(error).splitlines() if not line.strip().startswith("Source:")]
    return f"{' '.join(lines).replace('Parser key', 'the setting')}. {HELP_HINT}"
