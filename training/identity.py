"""What identifies a run beyond its settings: the user's own code, and the versions of the software."""

import functools
import hashlib
import inspect
import platform
import re
import site
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from importlib import metadata
from numbers import Number
from pathlib import Path, PurePath
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from .callbacks import Callback
from .config import TrainConfig

PACKAGE_ROOT = Path(__file__).parents[1]
LIBRARY_DIRECTORIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), "<frozen")
RECORDED_PACKAGES = "inkmae", "torch", "timm", "accelerate", "numpy", "pillow", "uharfbuzz", "transformers"
USER_CODE_KEY = f"user code (Python {sys.version_info.major}.{sys.version_info.minor})"
"""Bytecode differs between Python versions, so a hash is compared only with one of the same version."""
LITERAL_TYPES = str | bytes | Number | Enum | range | slice | PurePath | re.Pattern | np.generic | torch.dtype | None
"""The types whose `repr` describes a value completely."""
HYPERPARAMETERS = "betas", "eps", "momentum", "nesterov", "amsgrad", "weight_decay"
"""The compared entries of a parameter group. They are listed, because a torch upgrade may add others."""


def collect_identity(
    config: TrainConfig, model: Any, collator: object, optimizer: Any, scheduler: Any, callbacks: Iterable[Callback]
) -> dict[str, str]:
    """Return hashes, by name, of what decides a run's result besides its settings and data.

    A module of `model` can add its own in an attribute `identity`.
    """
    hooks = ("on_step_begin", "on_step_end")
    step_callbacks = [c for c in callbacks if any(getattr(type(c), h) is not getattr(Callback, h) for h in hooks)]
    identity = {
        USER_CODE_KEY: hash_user_code([*model.modules(), collator, type(optimizer), *step_callbacks]),
        "settings in code": hash_objects(list_overridden_settings(config, [*model.modules(), collator])),
        "optimizer settings": hash_objects(list(map(get_hyperparameters, optimizer.param_groups))),
        "scheduler": type(scheduler).__name__,
    }
    if scheduler:  # its settings may depend on the length, which changes when a run is extended
        settings = scheduler.state_dict(), getattr(scheduler, "lr_lambdas", None)
        identity[f"scheduler settings for {config.steps} steps"] = hash_objects(settings)
    for module in model.modules():
        identity |= value if isinstance(value := getattr(module, "identity", None), dict) else {}
    return identity


def list_overridden_settings(config: TrainConfig, roots: Iterable[object]) -> list[tuple[str, Any]]:
    """Return the (name, value) in which `roots` depart from a section of `config`, as with a script's `MaskConfig`."""
    sections: dict[type, dict] = {type(value): vars(value) for value in vars(config).values() if is_dataclass(value)}
    return [
        (name, value)
        for component in list_components(roots)
        if type(component) in sections
        for name, value in vars(component).items()
        if value != sections[type(component)][name]
    ]


def get_hyperparameters(group: dict[str, Any]) -> list[Any]:
    """Return the peak learning rate and the `HYPERPARAMETERS` of an optimizer's parameter group."""
    return [float(group.get("initial_lr", group["lr"])), *map(group.get, HYPERPARAMETERS)]


def hash_user_code(roots: Iterable[object]) -> str:
    """Return a hash of the user's own functions and objects among `roots` and inside inkmae's objects there.

    It covers their bytecode, their attributes, and the constants and helper functions that they refer to. Comments and
    formatting do not affect it. Code in installed libraries counts only by name.
    """
    return hash_objects(list(filter(is_user_object, list_components(roots))))


def hash_objects(value: object) -> str:
    """Return the hash of `describe_object(value)`."""
    return hashlib.sha256("\n".join(describe_object(value, frozenset(), {})).encode(errors="replace")).hexdigest()[:32]


def list_components(roots: Iterable[object]) -> list[object]:
    """Return `roots` and, recursively, the attributes of inkmae's objects among them. Data is left out."""
    components: dict[int, object] = {}

    def add_component(value: object) -> None:
        is_data = hasattr(value, "__getitem__") and not callable(value)  # which has its own fingerprint
        if is_data or id(value) in components:
            return
        components[id(value)] = value
        if type(value).__module__.startswith("inkmae."):
            for attribute in getattr(value, "__dict__", {}).values():
                add_component(attribute)

    for root in roots:
        add_component(root)
    return list(components.values())


def is_user_object(value: object) -> bool:
    """Return whether `value` is a partial function, or the user's own function or class or an instance of one."""
    return isinstance(value, functools.partial) or is_user_code(value if is_definition(value) else type(value))


def is_definition(value: object) -> bool:
    """Return whether `value` is a function, a method or a class."""
    return isinstance(value, type) or inspect.isroutine(value)


def is_user_code(definition: Any) -> bool:
    """Return whether a function, class or module is defined outside inkmae and the installed libraries."""
    name = definition.__name__ if isinstance(definition, ModuleType) else getattr(definition, "__module__", None) or ""
    if name.partition(".")[0] in {"inkmae", *sys.stdlib_module_names}:
        return False
    return not (getattr(sys.modules.get(name), "__file__", None) or "").startswith(LIBRARY_DIRECTORIES)


def describe_object(value: Any, used_names: frozenset[str], visited: dict[tuple, object]) -> Iterator[str]:
    """Yield strings that change whenever the behavior of `value` does.

    Args:
        value: Any object.
        used_names: The names in the code that refers to `value`. Of a module or a library's object, such as parsed
            arguments, only these attributes count.
        visited: The objects that are already described, by their ID and `used_names`.
    """
    if isinstance(value, TrainConfig | torch.nn.Parameter) or (id(value), used_names) in visited:
        return  # the run records its config and weights itself
    if isinstance(value, LITERAL_TYPES):
        yield repr(value)
    elif isinstance(value, np.ndarray | torch.Tensor):
        array = value.detach().double().cpu().numpy() if isinstance(value, torch.Tensor) else value
        yield hashlib.sha256(repr(array.tolist()).encode() if array.dtype == object else array.tobytes()).hexdigest()
    elif isinstance(value, set | frozenset):
        yield from sorted(token for member in value for token in describe_object(member, used_names, dict(visited)))
    else:
        if not isinstance(value, tuple):  # whether equal tuples are one object is up to the interpreter
            visited[id(value), used_names] = value
        yield getattr(value, "__name__", "") if is_definition(value) else type(value).__name__
        members, used_names = list_members(value, used_names)
        for member in members:
            yield from describe_object(member, used_names, visited)


def list_members(value: Any, used_names: frozenset[str]) -> tuple[Iterable[Any], frozenset[str]]:
    """Return the objects on which the behavior of `value` depends, and the names that its code uses."""
    if isinstance(value, list | tuple | Mapping):
        return [type(value), *(value.items() if isinstance(value, Mapping) else value)], used_names
    if isinstance(value, CodeType):
        return (value.co_code, value.co_names, value.co_consts), used_names
    if isinstance(value, functools.partial):
        return (value.func, value.args, value.keywords), used_names
    if inspect.ismethod(value):
        return (value.__func__, value.__self__), used_names
    if isinstance(value, property | functools.cached_property):
        return [value.fget if isinstance(value, property) else value.func], used_names
    if isinstance(value, classmethod | staticmethod) or "__wrapped__" in getattr(value, "__dict__", {}):
        return [value.__wrapped__], used_names  # such as a function under torch.no_grad or functools.cache
    if isinstance(value, FunctionType):
        if not is_user_code(value):
            return [], used_names
        names = collect_names(value.__code__)
        closure = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]  # skip empty cells
        referenced = [value.__globals__[name] for name in sorted(names) if name in value.__globals__]
        return (value.__code__, value.__defaults__, value.__kwdefaults__, closure, referenced), names
    if isinstance(value, type):
        namespaces = [vars(base) for base in value.__mro__ if is_user_code(base)]
        # From Python 3.14 on, the function that evaluates a class's annotations refers to its line number.
        members = [item for namespace in namespaces for item in namespace.items() if item[0] != "__annotate_func__"]
        return [item for item in members if not item[0].startswith("__") or inspect.isfunction(item[1])], used_names
    attributes = getattr(value, "__dict__", {})
    if isinstance(value, ModuleType) and not is_user_code(value):
        return [value.__name__], used_names
    if isinstance(value, torch.nn.Module) and type(value).__module__.startswith("torch"):
        return [value.extra_repr(), *value.children()], used_names  # such as the arguments of a torchvision transform
    if isinstance(value, ModuleType) or not is_user_code(type(value)):
        return [attributes[name] for name in sorted(used_names & attributes.keys())], used_names
    slots = inspect.getmembers_static(type(value), inspect.ismemberdescriptor)
    attributes = attributes | {name: getattr(value, name, None) for name, _ in slots}
    ignored = vars(torch.nn.Module()) if isinstance(value, torch.nn.Module) else {}
    methods = [member for base in type(value).__mro__ for member in vars(base).values() if inspect.isfunction(member)]
    names = frozenset().union(*(collect_names(method.__code__) for method in methods if is_user_code(method)))
    return [type(value), *(item for item in attributes.items() if item[0] not in ignored)], names


def collect_names(code: CodeType) -> frozenset[str]:
    """Return the global and attribute names that `code` and the functions nested in it use."""
    return frozenset(code.co_names).union(*(collect_names(c) for c in code.co_consts if isinstance(c, CodeType)))


def collect_versions() -> dict[str, str]:
    """Return the versions of Python and the main libraries, and the git revisions of inkmae and the main script."""
    versions = {"python": platform.python_version()}
    for name in RECORDED_PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    directories = {"inkmae_revision": PACKAGE_ROOT} if (PACKAGE_ROOT / ".git").exists() else {}
    script = getattr(sys.modules["__main__"], "__file__", None)
    directories["script_revision"] = Path(script).absolute().parent if script else Path.cwd()
    return versions | {name: revision for name, path in directories.items() if (revision := read_git_revision(path))}


def read_git_revision(directory: Path) -> str | None:
    """Return the commit that is checked out in `directory`, with "-dirty" if files differ from it, or None."""
    command = "git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"
    try:
        return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=10).stdout.strip() or None
    except (OSError, subprocess.TimeoutExpired):
        return None
