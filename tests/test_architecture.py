"""The code has the shape that docs/architecture.md gives it."""

import ast
import graphlib
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import safedist

ROOT, PACKAGE = Path(__file__).parents[1], Path(safedist.__file__).parent
PAGE = (ROOT / "docs/architecture.md").read_text()
SOURCES = {str(path.relative_to(PACKAGE)): path for path in PACKAGE.rglob("*.py")}


# From the lowest to the highest. Each imports only from those before it.
LAYERS = [
    "errors",
    "_wording",
    "config",
    "_compat",
    "_runtime",
    "_data",
    "_parallel",
    "collectives",
    "_reporting",
    "_step",
    "_evaluation",
    "_checks",
    "_checkpoint",
    "_run",
    "trainer",
    "_cli",
    "__main__",
    "__init__",
]


def imports_of(path):
    """The package's own, at any depth of the file."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name.startswith("safedist."))
        elif isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "safedist":
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    modules = {"safedist." + name.removesuffix(".py").replace("/", "."): path for name, path in SOURCES.items()}
    graph, wrong = {}, []
    for name, path in modules.items():
        graph[name] = {own if own in modules else own.rpartition(".")[0] for own in imports_of(path)} & set(modules)
        layer = name.split(".")[1]
        for other in {own.split(".")[1] for own in graph[name]} - {layer}:
            if layer == "tasks":
                wrong += [(name, other)] * other.startswith("_")
            elif other == "tasks" or LAYERS.index(other) > LAYERS.index(layer):
                wrong.append((name, other))
    assert wrong == []
    graphlib.TopologicalSorter(graph).prepare()


def test_the_tests_that_the_page_names_exist():
    named = re.findall(r"`(tests/.*?)`", PAGE)
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses_of_torch(source):
    """Private imports and attributes of torch's modules, and private attributes that torch's common objects have."""
    nodes, roots, found = list(ast.walk(ast.parse(source))), set(), []
    objects = nn.Module(), torch.zeros(1), torch.optim.SGD([torch.zeros(1)]), DataLoader([])
    attributes = {name for value in objects for name in dir(value) if is_private(name)}
    for node in (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)):
        for alias in node.names:
            path = ".".join(filter(None, [getattr(node, "module", None), alias.name])).split(".")
            if path[0] == "torch":
                roots.add(alias.asname or alias.name.partition(".")[0])
                found += filter(is_private, path)
    for node in (node for node in nodes if isinstance(node, ast.Attribute) and is_private(node.attr)):
        owner = ast.unparse(node.value)
        if owner.partition(".")[0] in roots or (node.attr in attributes and owner != "self"):
            found.append(node.attr)
    return found


def test_private_interfaces_of_torch_are_in_one_file():
    found = {name: set(private_uses_of_torch(path.read_text())) for name, path in SOURCES.items()}
    assert found.pop("_compat.py")
    # A metric is a module, and this file holds all that is private to metrics.
    found["_evaluation/internals.py"] -= {"_modules", "_buffers"}
    assert {name: uses for name, uses in found.items() if uses} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch.nn.modules.batchnorm import _BatchNorm",
        "import torch.distributed as dist\ndist.distributed_c10d._world",
        "model._buffers",
    ],
)
def test_every_form_of_private_use_is_seen(source):
    assert len(private_uses_of_torch(source)) == 1
