"""docs/api.md has every public name, method, setting and flag."""

import ast
import inspect
import re
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import typer

import safedist
from safedist import SafeTrainer, TrainerConfig, errors
from safedist._cli.commands import app

PACKAGE = Path(safedist.__file__).parent
PAGE = (Path(__file__).parents[1] / "docs/api.md").read_text()


def rows_under(heading):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return [line[2:-2].split(" | ") for line in section.splitlines() if re.match(r"\| \[?`", line)]


def code_in(*cells):
    return re.findall(r"`(.*?)`", " ".join(cells))


def entries_under(heading):
    return code_in(*(row[0] for row in rows_under(heading)))


def as_called(name, function):
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def test_every_exported_name_is_described():
    named = set(safedist.__all__) - {"SafeTrainer", "TrainerConfig", "SafedistError"}
    described = {*entries_under("Losses across ranks"), *entries_under("Using a model")}
    assert described == {as_called(name, getattr(safedist, name)) for name in named}
    assert entries_under("Errors") == [name for name, _ in inspect.getmembers(errors, inspect.isclass)]


def test_every_member_of_the_trainer_is_described_with_its_arguments():
    public = {name: value for name, value in vars(SafeTrainer).items() if not name.startswith("_")}
    members = {as_called(name, value) if callable(value) else name for name, value in public.items()}
    members |= {name for name in SafeTrainer.__annotations__ if not name.startswith("_")}
    members |= set(inspect.signature(SafeTrainer).parameters)
    optional = {
        *("example_input()", "export_step(*inputs)", "unordered_outputs()", "export_metadata()", "class_names"),
        *("predict_on_all_ranks(inputs, out)", "predict_step(inputs)"),
        *("score_samples(batch, outputs)", "analyse(samples)"),
    }
    assert set(entries_under("SafeTrainer")) == members | optional
    assert f"`{as_called('SafeTrainer', SafeTrainer)}`" in PAGE


def test_every_setting_is_described_with_its_default():
    described = [(name, row[1].strip("`")) for row in rows_under("TrainerConfig") for name in code_in(row[0])]
    defaults = [(name, None if name == "output_dir" else ast.literal_eval(text)) for name, text in described]
    assert defaults == [(field.name, field.default) for field in fields(TrainerConfig)]


def test_every_command_is_described_with_its_flags():
    described = {}
    for usage in entries_under("Commands"):
        described.setdefault(usage.split()[1], set()).update(re.findall(r"--\w[\w-]*", usage))
    assert described == {
        name: {flag for option in command.params for flag in option.opts if flag.startswith("-")}
        for name, command in typer.main.get_command(app).commands.items()
    }


def test_every_name_of_a_task_is_listed():
    rows = [row for row in rows_under("Tasks") if "safedist.tasks" in row[0]]
    listed = {code_in(row[0])[0]: set(code_in(row[1])) for row in rows}
    assert set(listed) == {f"safedist.tasks.{path.stem}" for path in PACKAGE.glob("tasks/[a-z]*")}
    assert [
        name for module, names in listed.items() for name in import_module(module).__all__ if name not in names
    ] == []
