"""Lookup of a subclass by its `name` attribute."""

from .errors import require


def find_subclass[Base](base: type[Base], name: str, kind: str) -> type[Base]:
    """Return the most recently defined class, among `base` and its subclasses, whose own `name` attribute is `name`.

    Nothing is imported, so a name from a file cannot run code. The error for an unknown name calls it a `kind`.
    """
    classes = {vars(member)["name"]: member for member in _list_class_tree(base) if "name" in vars(member)}
    require(
        name in classes,
        f"the {kind} {name!r} is none of {', '.join(classes)}. If it is your own, import its module first, in Python.",
    )
    return classes[name]


def _list_class_tree[Base](base: type[Base]) -> list[type[Base]]:
    """Return `base` and all its direct and indirect subclasses, depth first."""
    return [base, *(member for child in base.__subclasses__() for member in _list_class_tree(child))]
