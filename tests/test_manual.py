"""The examples of the README and the manual run, and the manual's links lead somewhere."""

import re
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader, TensorDataset

from safedist import TrainerConfig
from tests.cli.harness import SAFEDIST
from tests.ranks import free_port
from tests.training.cases import assert_close, layers, rows

ROOT = Path(__file__).parents[1]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readmes_script_trains_one_model_under_every_launcher(start, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    Path("train.py").write_text(python_blocks("README.md")[0])
    launchers = [
        [sys.executable, "train.py"],
        [*SAFEDIST, "launch", "train.py", "--nproc", "2"],
        ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "train.py"],
        ["accelerate", "launch", "--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}", "train.py"],
    ]
    weights = []
    for number, program in enumerate(launchers):
        result = start(program=program).finish(240)
        assert result.status == 0, result.stderr
        scores = re.findall(r"'accuracy': ([\d.]+)", result.stdout)
        assert len(scores) == (2 if number else 1)
        assert float(scores[0]) > 0.85
        (run,) = Path("runs").iterdir()
        weights.append(load_file(run.rename(f"run-{number}") / "model.safetensors"))
        assert_close(weights[-1], weights[0], 1e-5)
    assert_close(weights[2], weights[1], 0)
    assert_close(weights[3], weights[1], 0)


def train_example(name):
    namespace = {}
    for block in python_blocks("docs/from-ddp.md"):
        exec(block, namespace)
    torch.manual_seed(0)
    x, y, index = rows(15).tensors
    if name == "Gan":
        model, dataset = layers(generator=None, critic=None).double(), TensorDataset(x, y)
        optimizer = {part: torch.optim.SGD(model[part].parameters(), lr=0.1) for part in model}
    else:
        model, dataset = layers(vision=None, language=None, decoder=None).double(), TensorDataset(x, y, index % 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    before = [layer.weight.clone() for layer in model.values()]
    namespace[name](model, optimizer, DataLoader(dataset, 7), TrainerConfig(max_epochs=2, device="cpu")).fit()
    assert all((layer.weight != weight).all() for layer, weight in zip(model.values(), before, strict=True))
    return model.state_dict()


@pytest.mark.parametrize("name", ["Captioner", "Gan"])
def test_the_manuals_trainers_give_one_result(pools, name):
    assert_close(pools[3].run(train_example, name)[2], pools[1].run(train_example, name)[0])


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
