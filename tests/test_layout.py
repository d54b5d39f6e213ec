"""The layering that docs/architecture.md describes."""

import ast
import graphlib
import re

import pytest

import inkmae

from helpers import ROOT

LAYERS = ["cli", "api", "training", "inference", "tasks", "teachers", "models", "data", "configs", "util"]
SOURCES = [ROOT / "api.py", *(path for layer in LAYERS for path in (ROOT / layer).rglob("*.py"))]


def list_imported_files(path):
    """Yield the source files that `path` imports, also inside functions, but not only for type checking."""
    nodes = [ast.parse(path.read_text(encoding="utf-8"))]
    while nodes:
        node = nodes.pop()
        if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            nodes.extend(ast.iter_child_nodes(node))
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                candidates = base / f"{alias.name}.py", base.with_suffix(".py"), base / "__init__.py"
                yield next(candidate for candidate in candidates if candidate.is_file())


def test_imports_run_down_the_layers_without_cycles():
    graph = {path: set(list_imported_files(path)) & set(SOURCES) for path in SOURCES}
    depths = {path: LAYERS.index(path.relative_to(ROOT).parts[0].removesuffix(".py")) for path in SOURCES}
    assert not [(path, other) for path in SOURCES for other in graph[path] if depths[other] < depths[path]]
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(SOURCES)


@pytest.mark.parametrize("script", ["main_pretrain.py", "main_finetune.py"])
def test_script_uses_only_public_documented_names(script):
    source = (ROOT / script).read_text(encoding="utf-8")
    page = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
    assert not re.search(r"(from|import) inkmae\.", source)
    for name in re.findall(r"inkmae\.(\w+)", source):
        assert name in inkmae.__all__ and f"`{name}`" in page, name


def test_every_public_name_has_a_docstring():
    definitions = {name: getattr(inkmae, name) for name in inkmae.__all__ if name != "STARTER"}
    assert not [name for name, value in definitions.items() if (value.__doc__ or f"{name}(").startswith(f"{name}(")]
