"""Validation of dataclass settings against their annotations, for values from Python and from stored JSON.

Flags and config files go through jsonargparse in `parsing.py`, whose import loading a model must not wait for.
"""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from .errors import UserError, require

Device = Literal["auto", "cpu", "cuda", "mps"]

MAX_JSON_BYTES = 32 << 20
"""The size limit of a settings file. The largest in use hold some ten thousand label names."""


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested dicts into one dict whose keys are dotted names, each starting with `prefix`."""
    flat = {}
    for name, value in settings.items():
        flat |= flatten_settings(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in the file at `path`, or an empty dict if the file does not exist."""
    if not path.is_file():
        return {}
    require(
        path.stat().st_size <= MAX_JSON_BYTES,
        f"{path} exceeds the limit of {MAX_JSON_BYTES >> 20} MB for settings. Check that it is the right file.",
    )
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from error
    require(isinstance(content, dict), f"{path} is damaged (it contains no JSON object). Restore it from a copy.")
    return content


def load_dataclass[Settings](
    schema: type[Settings], values: Any, section: str, required: Collection[str] = ()
) -> Settings:
    """Create a dataclass from stored JSON values, after checking their names and types.

    Args:
        schema: The dataclass.
        values: What `asdict` returned when the file was written. A damaged file may supply anything.
        section: The name of `values` in error messages.
        required: The fields that must be present. Others may be newer than the file, and take their defaults.
    """
    require(isinstance(values, dict), f"{section} is missing or contains no settings.")
    types = {field.name: field.type for field in fields(schema)}  # pyright: ignore[reportArgumentType]
    for name in required:
        require(name in values, f"{section}.{name} is missing.")
    for name, value in values.items():
        require(name in types, f"{section} has the setting {name!r:.40}, which this release does not know.")
        _check_type(f"{section}.{name}", value, types[name])
    return schema(**values)


def check_choices(settings: Any, section: str = "") -> None:
    """Raise `UserError` if a `Literal` field of the dataclass `settings` has a value that is not listed."""
    for field in fields(settings):
        if _list_choices(field.type):
            _check_type(f"{section}.{field.name}".lstrip("."), getattr(settings, field.name), field.type)


def _check_type(name: str, value: Any, annotation: Any) -> None:
    """Raise `UserError` if the setting `name` has a `value` that does not match `annotation`."""
    if _has_type(value, annotation):
        return
    if choices := _list_choices(annotation):
        raise UserError(f"{name} is {value!r:.40}. Choose one of {', '.join(map(str, choices))}.")
    expected = annotation.__name__ if isinstance(annotation, type) else annotation
    raise UserError(f"{name} cannot be {value!r:.40} (expected {expected}).")


def _has_type(value: Any, annotation: Any) -> bool:
    """Return whether `value` matches `annotation`. Floats must be finite, and types that JSON lacks always match."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return any(_has_type(value, member) for member in arguments)
    if origin is Literal:  # True and 1.0 compare equal to 1
        return value in arguments and (type(value) not in (bool, float) or type(value) in map(type, arguments))
    if origin is list:
        return isinstance(value, list) and all(_has_type(item, arguments[0]) for item in value)
    if annotation is float:
        return type(value) in (int, float) and math.isfinite(value)
    return type(value) is annotation or annotation not in (bool, int, str, NoneType)


def _list_choices(annotation: Any) -> tuple[Any, ...]:
    """Return the values of a `Literal`, or of all those in a union."""
    if get_origin(annotation) in (Union, UnionType):
        return tuple(choice for member in get_args(annotation) for choice in _list_choices(member))
    return get_args(annotation) if get_origin(annotation) is Literal else ()
