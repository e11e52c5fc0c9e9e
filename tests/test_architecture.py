"""The code has the shape that docs/architecture.md gives it."""

import ast
import inspect
import re
import traceback
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import safedist
from tests.training.cases import Case, CaseTrainer

ROOT, PACKAGE = Path(__file__).parents[1], Path(safedist.__file__).parent
PAGE = (ROOT / "docs/architecture.md").read_text()
SOURCES = {str(path.relative_to(PACKAGE)): path for path in PACKAGE.rglob("*.py")}


def test_the_page_names_each_file_of_the_core_once():
    named = []
    for line in PAGE.splitlines():
        folder = re.match(r"\| `(\w+/)` \|", line)
        named += [(folder[1] if folder else "") + name for name in re.findall(r"`(?!tests/)([\w/]+\.py)`", line)]
    core = [name for name in SOURCES if not name.startswith("tasks/") and not name.endswith("/__init__.py")]
    assert sorted(named) == sorted(core)


def test_the_tests_that_the_page_names_exist():
    named = re.findall(r"`(tests/.*?)`", PAGE)
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def frames_around_the_loss():
    stacks = []

    class Looking(CaseTrainer):
        def compute_loss(self, batch):
            if self.step == 1:
                codes = [frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe())]
                stacks.append(
                    [code.co_qualname for code in codes[::-1] if Path(code.co_filename).is_relative_to(PACKAGE)]
                )
            return super().compute_loss(batch)

    Case(steps=2).trainer(Looking).fit()
    return stacks


@pytest.mark.parametrize("world_size", [1, 2])
def test_at_most_seven_frames_lie_between_fit_and_the_loss(pools, world_size):
    for (stack,) in pools[world_size].run(frames_around_the_loss):
        assert len(stack) <= 7
        assert stack == re.findall(r"\w+\.\w+", PAGE.split("```")[1])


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
