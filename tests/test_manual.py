"""The examples of the README and the manual run, and the manual's links lead somewhere."""

import copy
import re
import shlex
import sys
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from safedist import SafeTrainer, TrainerConfig, all_gather
from tests.cli.harness import SAFEDIST
from tests.ranks import free_port
from tests.run_folder import log_of
from tests.training.cases import assert_close, collected_warnings, layers, rows

ROOT = Path(__file__).parents[1]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def readmes_script():
    return python_blocks("README.md")[1]


def run_script(script):
    namespace = {"__name__": "__main__"}
    with collected_warnings() as messages:
        exec(script.replace("TrainerConfig(", "TrainerConfig(device='cpu', "), namespace)
    return namespace, messages


def shortened(script):
    # The trainer shuffles by its own seed.
    return script.replace("shuffle=True", "shuffle=False").replace(":800", ":150")


def readmes_weights_and_a_plain_loops():
    script = shortened(readmes_script())
    trained, messages = run_script(script)
    plain, _ = run_script(script.partition("trainer = ")[0])
    model, optimizer = plain["model"], plain["optimizer"]
    for batch in [*plain["loader"]] * plain["config"].max_epochs:
        optimizer.zero_grad()
        sum(plain["Classifier"].compute_loss(SimpleNamespace(model=model), batch).values()).backward()
        optimizer.step()
    return trained["model"].state_dict(), model.state_dict(), messages


def test_the_readmes_script_gives_the_weights_of_a_plain_loop(pools):
    trained, plain, messages = pools[2].run(readmes_weights_and_a_plain_loops)[0]
    assert messages == []
    assert_close(trained, plain, 1e-5)


@pytest.mark.long
def test_the_readmes_commands_run_as_they_stand(start, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    readme = (ROOT / "README.md").read_text()
    Path("train.py").write_text(readmes_script())
    for command in re.findall(r"(?m)^\$ (?:\w+= )?safedist (.*)", readme):
        result = start(program=[*SAFEDIST, *shlex.split(command, comments=True)]).finish(240)
        assert result.status == 0, result.stderr
        if command.startswith("launch train.py"):
            shown = re.search(r"(?s)^the term penalty.*?results\.", readme, re.MULTILINE)[0]
            assert " ".join(shown.split()) in result.stderr
    result = start(program=[sys.executable, "-c", python_blocks("README.md")[0]]).finish(120)
    assert re.fullmatch(r"tensor\(0\.\d+\)\n", result.stdout), result.stderr


@pytest.mark.long
def test_the_readmes_script_trains_one_model_under_every_launcher(start, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    Path("train.py").write_text(readmes_script())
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
        assert len(scores) == 1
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
    config = TrainerConfig(max_epochs=2, device="cpu", split_check="error")
    namespace[name](model, optimizer, DataLoader(dataset, 7), config).fit()
    assert all((layer.weight != weight).all() for layer, weight in zip(model.values(), before, strict=True))
    return model.state_dict()


@pytest.mark.parametrize("name", ["Captioner", "Gan"])
def test_the_manuals_trainers_give_one_result(pools, name):
    assert_close(pools[3].run(train_example, name)[2], pools[1].run(train_example, name)[0])


def work_around_training():
    start = shortened(readmes_script()).partition("trainer = ")[0]
    start += "day, night, test_loader = loader, held_out, held_out"
    names, messages = run_script("\n".join(["import copy", start, *python_blocks("docs/everyday.md")]))
    expected = names["model"].eval()(names["points"][800:]).detach()
    return (
        {name: names[name] for name in ("scores", "history", "test_scores", "last_scores", "outputs")},
        expected,
        messages,
    )


def test_the_everyday_examples_do_what_the_page_says(pools):
    results, logits, messages = pools[2].run(work_around_training)[0]
    scores, history = results["scores"], results["history"]
    assert messages == []
    assert list(scores) == ["day/accuracy", "night/accuracy", "ema/day/accuracy", "ema/night/accuracy"]
    assert (len(history), history[-1]) == (3, scores)
    assert results["test_scores"]["ema/accuracy"] == max(own["ema/night/accuracy"] for own in history)
    assert results["last_scores"] == {"accuracy": scores["night/accuracy"]}
    torch.testing.assert_close(results["outputs"]["logits"], logits)


def log_and_score():
    start = shortened(readmes_script()).partition("trainer = ")[0]
    scoring = python_blocks("docs/evaluation.md")[0]
    fit = "logged = Logged(model, optimizer, loader, TrainerConfig(max_steps=1))\nlogged.fit()"
    names, _ = run_script("\n".join([start, python_blocks("docs/logs.md")[0], fit, scoring]))
    share = (names["loader"].dataset[:64][1] == 0).float().mean().item()
    return Path(names["logged"].config.output_dir).resolve(), share, names["scores"]


def test_the_examples_of_logging_and_scoring_do_what_their_pages_say(pools):
    run, share, scores = pools[2].run(log_and_score)[0]
    assert log_of(run)[0]["share_of_class_0"] == pytest.approx(share)
    assert list(scores) == ["accuracy"]


def test_the_manuals_metric_gives_its_scores():
    names = {}
    exec(python_blocks("docs/evaluation.md")[1], names)
    assert names["Errors"]()(torch.tensor([0.5, 2.0, 3.0, 4.0]), torch.zeros(4)) == {"median": 2, "misses": 0.75}


def train_contrastive(trainer, setting):
    names = {
        "torch": torch,
        "F": F,
        "SafeTrainer": SafeTrainer,
        "TrainerConfig": TrainerConfig,
        "all_gather": all_gather,
    }
    exec("\n".join([*python_blocks("docs/memory.md"), *python_blocks("docs/promise.md")]), names)
    torch.manual_seed(0)
    model = nn.Sequential(OrderedDict(blocks=nn.Sequential(nn.Linear(4, 4), nn.Tanh()))).double()
    plain, loader = copy.deepcopy(model), DataLoader(rows(22), 11)
    config = replace(names[setting], device="cpu")
    names[trainer](model, torch.optim.SGD(model.parameters(), lr=0.1), loader, config).fit()
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for x, y, _ in [*loader] * config.max_epochs:
        optimizer.zero_grad()
        F.cross_entropy(plain(x) @ plain(y).T, torch.arange(len(x))).backward()
        optimizer.step()
    return model.state_dict(), plain.state_dict()


@pytest.mark.parametrize(
    ("trainer", "setting"),
    [
        ("Contrastive", "in_micro_batches"),
        ("Contrastive", "found_by_itself"),
        ("Contrastive", "recomputed"),
        ("Pairs", "found_by_itself"),
    ],
)
def test_the_contrastive_examples_equal_a_plain_loop(pools, trainer, setting):
    assert_close(*pools[2].run(train_contrastive, trainer, setting)[1])


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_links_to_every_page():
    linked = set(
        re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text().partition("## Documentation")[2])
    )
    assert linked == {page.name for page in ROOT.glob("docs/*.md")}
