"""Reading recipes and overrides as people type them."""

from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from safedist import SafedistError
from safedist._cli.recipe.loading import load_recipe
from safedist._cli.recipe.parsing import dump_yaml, parse_yaml

pytestmark = pytest.mark.usefixtures("project")


def load(text, *overrides):
    Path("mine.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
    return load_recipe("mine.yaml", overrides).values


TYPED = [
    ("1e4", 10000),
    ("2.5E3", 2500),
    ("10_000", 10000),
    ("1e-3", 0.001),
    (".5", 0.5),
    ("-2", -2),
    ("None", None),
    ("null", None),
    ("True", True),
    ("off", False),
    ("(256,128)", [256, 128]),
    ("( 0.9, 1e-2 )", [0.9, 0.01]),
    ("(3,)", [3]),
    ("[256,128]", [256, 128]),
    ("'1e4'", "1e4"),
    ("010", "010"),
    ("12:30", "12:30"),
    ("2024-01-31", "2024-01-31"),
    ("(1) first try", "(1) first try"),
]


@pytest.mark.parametrize(("text", "value"), TYPED)
def test_value_means_the_same_in_a_block_in_braces_and_on_the_command_line(text, value):
    for values in (
        load(f"extends: toy.yaml\nmodel:\n  anything: {text}  # a comment\n"),
        load(f"extends: toy.yaml\nmodel: {{anything: {text}, spare: true}}"),
        load("extends: toy.yaml", f"model.anything={text}"),
    ):
        assert repr(values["model"]["anything"]) == repr(value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_recipe_saved_on_windows_is_the_clean_one(encoding):
    text = Path("toy.yaml").read_text().replace("[2, 2]", "(2, 2)").replace("\n", "\r\n")
    assert load(text.encode(encoding)) == load_recipe("toy.yaml").values


@pytest.mark.parametrize("path", ["001", "2024", "1.10", "a, b", "day #2", "x: y", "[old] set", "yes", "a=b", "é 猫"])
def test_path_on_the_command_line_is_kept_as_typed(path):
    assert load_recipe("toy.yaml", [f"data.root={path}"]).values["data"]["root"] == path


def test_home_is_expanded_in_a_folder_and_drop_path_stays_a_number():
    values = load_recipe("toy.yaml", ["data.root=~/set", "model.drop_path=0.1"]).values
    assert (values["data"]["root"], values["model"]["drop_path"]) == (str(Path.home() / "set"), 0.1)


def test_extends_merges_by_key_and_is_relative_to_its_file():
    Path("deep").mkdir()
    Path("deep/middle.yaml").write_text("extends: ../toy.yaml\noptimizer: {lr: 0.5}\ndata: {shape: [9, 9]}")
    values = load("extends: deep/middle.yaml\nrun: {seed: 3}", "data.shape.1=7", "trainer.pause=1")
    assert values["optimizer"] == {"_target_": "torch.optim.SGD", "lr": 0.5, "momentum": 0.9}
    assert values["run"] == {"max_steps": 12, "device": "cpu", "output_dir": "run", "seed": 3}
    assert values["data"]["shape"] == [9, 7]
    assert values["trainer"] == {"_target_": "toy.Regression", "pause": 1}


def test_another_target_does_not_inherit_the_keys_of_the_old_one():
    adam = {"_target_": "torch.optim.Adam", "eps": 1}
    assert load("extends: toy.yaml\noptimizer: {_target_: torch.optim.Adam, eps: 1}")["optimizer"] == adam
    assert load("extends: toy.yaml", "optimizer.eps=1", "optimizer._target_=torch.optim.Adam")["optimizer"] == adam
    assert load("extends: toy.yaml", "optimizer._target_=torch.optim.SGD")["optimizer"]["momentum"] == 0.9


def test_end_that_is_given_later_replaces_both_and_a_time_limit_replaces_none():
    def ends(text, *overrides):
        return {name: end for name, end in load(text, *overrides)["run"].items() if name.startswith("max_")}

    assert ends("extends: toy.yaml", "run.max_epochs=50") == {"max_epochs": 50}
    assert ends("extends: toy.yaml\nrun: {max_epochs: 3}") == {"max_epochs": 3}
    assert ends("extends: toy.yaml\nrun: {max_epochs: 3}", "run={max_steps: 5}") == {"max_steps": 5}
    assert ends("extends: toy.yaml", "run.max_time=1h", "run.max_epochs=null") == {
        "max_steps": 12,
        "max_time": "1h",
        "max_epochs": None,
    }


def test_file_may_extend_the_shipped_recipe_of_its_own_name():
    Path("demo.yaml").write_text("extends: demo.yaml\nrun: {seed: 5}")
    values = load_recipe("demo.yaml").values
    assert (values["run"]["seed"], values["model"]["pretrained"]) == (5, False)


def test_aliases_are_copies_and_merge_keys_work():
    text = "extends: toy.yaml\nmodel:\n  anything: [&a {x: 1, y: 2}, *a, {<<: *a, y: 3}]"
    assert load(text, "model.anything[0].x=9")["model"]["anything"] == [
        {"x": 9, "y": 2},
        {"x": 1, "y": 2},
        {"x": 1, "y": 3},
    ]


ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))
BAD_FILES = {
    "repeated": ("run: {seed: 1}\nmodel: {}\nrun: {seed: 2}", "mine.yaml, line 3: run is repeated from line 1"),
    "tab": ("run:\n\tseed: 1", "line 2: .*Use spaces"),
    "pasted space": ("run:\n  seed:\xa01\n  max_steps: 2", "no-break space"),
    "pasted fence": ("```yaml\nrun: {}\n```", "Remove the lines"),
    "unclosed": ("run: {seed: 1\nmodel: {}", "mine.yaml, line 2"),
    "empty": ("# nothing\n", "mine.yaml is not a recipe"),
    "latin-1": ("# café\nrun: {}".encode("latin-1"), "Save it as UTF-8"),
    "tag": ("model: !!python/object:toy.Network {}", "Name code with _target_"),
    "section": ("extends: toy.yaml\noptimiser: {}", "optimiser is not a key. Did you mean optimizer"),
    "unindented": ("extends: toy.yaml\nmax_epochs: 1", "Did you mean run.max_epochs"),
    "absent section": ("trainer: toy.Regression", "the recipe has no data"),
    "absent parent": ("extends: reid/smal", "mine.yaml extends .*Did you mean reid/small"),
    "two parents": ("extends: [a, b]", "extends must be one"),
    "loop": ("extends: other.yaml", "loop: mine.yaml -> other.yaml -> mine.yaml"),
    "large": ("#" * (2**20 + 1), "larger than 1 MiB"),
    "deep": ("run: " + "[" * 5000, "more than 32 deep"),
    "own alias": ("run: &a [*a]", "more than 32 deep"),
    "aliases": (ALIASES, "more than 50,000 values"),
}


@pytest.mark.parametrize(("text", "message"), BAD_FILES.values(), ids=BAD_FILES)
def test_bad_file_is_named_with_its_cause(text, message):
    Path("other.yaml").write_text("extends: mine.yaml")
    with pytest.raises(SafedistError, match=message):
        load(text)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("run.max_step=1", "Did you mean run.max_steps"),
        ("lr=1", "Did you mean optimizer.lr"),
        ("modle.spare=true", "Did you mean model.spare"),
        ("run.seed", "is not KEY=VALUE"),
        ("data.root=", "has no value"),
        ("data.shape.2=1", r"data.shape is \[2, 2\], which has no 2"),
        ("data.shape=[1,", "data.shape, line 1"),
        ("model=resnet18", "model must hold keys and values"),
    ],
)
def test_bad_override_is_named(override, message):
    with pytest.raises(SafedistError, match=message):
        load_recipe("toy.yaml", [override])


@given(st.lists(st.text("01e.-_(), Nonely:#'$é") | st.integers(-(10**9), 10**9) | st.floats(allow_nan=False)))
def test_saved_values_read_back_the_same_here_and_in_plain_yaml(values):
    assert parse_yaml(dump_yaml(values), "saved") == yaml.safe_load(dump_yaml(values)) == values
