"""References give what omegaconf gives, and those that grow without bound are refused."""

import sys
import time
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

from safedist import SafedistError
from safedist._cli.recipe import references
from safedist._cli.recipe.loading import load_recipe
from safedist._cli.recipe.references import References
from tests.commands import build_trainer

pytestmark = pytest.mark.usefixtures("project")


def write(anything):
    Path("mine.yaml").write_text(yaml.safe_dump({"extends": "toy.yaml", "model": {"anything": anything}}, width=10**6))
    return "mine.yaml"


def levels(first, grown, count=40):
    """Values that are each made from the one before. The last comes first, so that nothing is resolved on the way."""
    later = {f"a{number}": grown(f"model.anything.a{number - 1}") for number in range(count, 0, -1)}
    return {"a": f"${{model.anything.a{count}}}", **later, "a0": first, "name": "a0"}


GROWING = {
    "text": levels("x" * 10, lambda key: f"${{{key}}}" * 9, 10),
    "lists": levels([1, 2], lambda key: [f"${{{key}}}"] * 9, 12),
    "mappings": levels({"x": 1}, lambda key: dict.fromkeys("ab", f"${{{key}}}"), 25),
    "wide lists": levels([0] * 900, lambda key: [f"${{{key}}}"] * 9, 4),
    "computed keys": levels("xx", lambda key: f"${{${{oc.select:absent,{key}}}}}" * 2),
    "arguments as text": levels("xx", lambda key: f"${{oc.env:ABSENT,'${{{key}}}${{{key}}}'}}"),
    "arguments as lists": levels(1, lambda key: f"${{oc.select:absent,[${{{key}}},${{{key}}}]}}"),
    "a resolver's keys": levels("xx", lambda key: f"${{oc.select:{key}}}" * 2),
    "decoded": levels("x", lambda key: f"\\${{oc.decode:\\${{{key}}}}}" * 2, 14) | {"a": "${oc.decode:${.a14}}"},
    "a long chain": levels(1, lambda key: f"${{{key}}}", 1000),
    "one long value": {"a": "${run.max_steps}" * 50_000},
    "one inside another": {"a": "${" * 500 + "x" + "}" * 500},
    "brackets": {"a": "${oc.select:x," + "[" * 500 + "]" * 500 + "}"},
    "a loop": {"a": "${.b}", "b": "x${.a}"},
    "a loop of lists": {"a": ["${..b}"], "b": ["${..a}"]},
}


@pytest.mark.parametrize("anything", GROWING.values(), ids=GROWING)
def test_growth_is_refused_promptly(monkeypatch, anything):
    # A tenth of the limit spares the suite a second for each.
    monkeypatch.setattr(references, "MOST_BYTES", 100_000)
    recipe, started = write(anything), time.process_time()
    with pytest.raises(SafedistError, match=r"model\.anything.*(100,000 characters|refers to itself|Recursive)"):
        build_trainer(load_recipe(recipe))
    assert time.process_time() - started < 10


def test_growth_on_the_command_line_is_refused_before_torch_is_imported(start):
    overrides = ["model.a0=xx", *(f"model.a{n + 1}=${{model.a{n}}}${{model.a{n}}}" for n in range(40))]
    importing = (sys.executable, "-X", "importtime", "-m", "safedist")
    status, _, stderr = start("launch", "toy.yaml", *overrides, "--nproc", 2, program=importing).finish()
    assert (status, "1,048,576 characters" in stderr, "torch" in stderr) == (1, True, False)


def test_growth_that_only_the_data_shows_is_refused_when_the_trainer_is_built():
    recipe = load_recipe(
        write(levels("${dataset:note}", lambda key: f"${{{key}}}" * 2, 12)), [f"data.note={'x' * 999}"]
    )
    with pytest.raises(SafedistError, match="1,048,576 characters"):
        build_trainer(recipe)


def test_chain_that_does_not_grow_is_resolved():
    anything = levels("", lambda key: f"${{{key}}}" * 2, 12)
    assert build_trainer(load_recipe(write(anything))).model.anything["a"] == ""


def test_long_list_of_the_data_is_not_the_recipes_growth():
    class Data:
        names = tuple(range(3))
        counts = list(range(60_000))  # noqa: RUF012

    values = {"counts": "${dataset:counts}", "again": "${counts}", "names": "${dataset:names}"}
    assert References(values, Data).resolve() == {"counts": Data.counts, "again": Data.counts, "names": (0, 1, 2)}


def test_values_are_those_of_omegaconf():
    values = {
        "size": [64, "${half}"],
        "half": 32,
        "kind": "wide",
        "sizes": {"wide": "${size}", "narrow": ["${...half}", 8], "other": "${alias.narrow[1]}"},
        "alias": "${sizes}",
        "chosen": "${sizes.${kind}}",
        "through": "${alias.wide.1}",
        "text": "${kind}-${alias.wide[0]} costs \\${price}",
        "copy": "${text}",
        "selected": "${oc.select:sizes.absent,${through}}",
        "decoded": "${oc.decode:'[1, ${half}]'}",
        "listed": "${oc.dict.values:sizes}",
        "created": "${oc.create:{a: ${chosen}}}",
    }
    assert References(values).resolve() == OmegaConf.to_container(OmegaConf.create(values), resolve=True)
