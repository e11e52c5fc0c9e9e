"""`safedist export` on a user's own trainer: what it takes, and what it refuses."""

import json
import zipfile
from pathlib import Path
from types import SimpleNamespace

import onnxruntime
import pytest
import torch
from torch import nn

from safedist import SafedistError, SafeTrainer, TrainerConfig, export
from safedist._cli import commands, formats
from tests.cli.harness import plain_model, safedist

pytestmark = pytest.mark.usefixtures("project")


def test_own_recipe_is_told_of_example_input_and_then_gives_the_checkpoints_model():
    assert safedist("launch", "toy.yaml", "run.checkpoint_every=6").status == 0
    line = ["export", "run", "--out", "new/model.pt2", "--checkpoint", "run/checkpoints/step-00000006"]
    status, _, stderr = safedist(*line)
    assert (status, "Regression has no method example_input" in stderr) == (1, True), stderr

    with open("toy.py", "a") as code:
        code.write("\n    def example_input(self):\n        return torch.rand(1, 4, dtype=torch.float64)\n")
    status, _, stderr = safedist(*line)
    assert (status, "takes x [N, 4], and gives output [N, 1]" in stderr) == (0, True), stderr
    points = torch.randn(5, 4, dtype=torch.float64)
    torch.testing.assert_close(torch.export.load("new/model.pt2").module()(points), plain_model(6)[0](points))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(10, 3)

    def forward(self, ids, unused=None, mask=None):
        words = self.words(ids) * mask[..., None]
        return {
            "logits": nn.functional.scaled_dot_product_attention(words, words, words),
            "loss": None,
            "mask": mask.sum(1),
        }


def test_inputs_by_keyword_and_outputs_by_name_become_plain_tensors():
    model = Tagger()
    batch = {"mask": torch.rand(4, 6).round(), "ids": torch.randint(10, (4, 6))}
    export(SimpleNamespace(model=model, example_input=lambda: batch), Path("tagger.onnx"))
    session = onnxruntime.InferenceSession("tagger.onnx")
    assert [(one.name, one.shape) for one in session.get_inputs()] == [("mask", ["batch", 6]), ("ids", ["batch", 6])]
    (logits,) = session.run(["logits"], {name: value.numpy() for name, value in batch.items()})
    torch.testing.assert_close(torch.from_numpy(logits), model(**batch)["logits"])


class Faulty(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, x):
        if self.fault == "value" and x.sum() > 0:
            return -x
        if self.fault == "size" and x.shape[0] > 64:
            return -x
        if self.fault == "single" and x.shape[0] == 1:
            return -x
        if self.fault == "loop":
            return torch.stack([row.flip(0) for row in x])
        if self.fault == "shape":
            return x @ x.new_ones(7)
        return {"noise": x + torch.rand_like(x), "text": [x, "cat"], "nan": x * torch.nan}.get(self.fault, x + 1)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("value", r"(?s)x\.sum\(\) > 0.*must not branch"),
        ("size", "batches of at most 64"),
        ("single", "for a batch of 1, `output` differs"),
        ("loop", "must not branch on a tensor's values or on the batch size"),
        ("shape", r"(?s)fails on the example input.*new_ones\(7\)"),
        ("noise", "draws random numbers"),
        ("text", "output_1 is a str"),
        ("nan", "gives NaN"),
    ],
)
def test_model_that_cannot_be_exported_is_named_and_the_earlier_file_stays(fault, message, capfd):
    Path("out").mkdir()
    Path("out/model.pt2").write_text("earlier")
    with pytest.raises(SafedistError, match="Faulty cannot be exported") as caught:
        export(SimpleNamespace(model=Faulty(fault), example_input=lambda: torch.rand(3, 4)), Path("out/model.pt2"))
    assert caught.match(message)
    assert {file.name: file.read_text() for file in Path("out").iterdir()} == {"model.pt2": "earlier"}
    assert capfd.readouterr() == ("", "")


def test_operator_that_onnx_lacks_is_named():
    trainer = SimpleNamespace(model=nn.Identity(), example_input=lambda: torch.rand(3, 4), export_step=lambda x: x.i0())
    with pytest.raises(SafedistError, match=r"(?s)cannot be exported to \.onnx: .*i0.*Try \.pt2"):
        export(trainer, Path("model.onnx"))
    assert not list(Path().glob("*model.onnx*"))


@pytest.mark.parametrize("example", [None, torch.tensor(1.0), (torch.ones(2), 3), (torch.ones(2), torch.ones(3))])
def test_example_that_is_no_batch_is_refused(example):
    with pytest.raises(SafedistError, match="example_input must return a tensor"):
        export(SimpleNamespace(model=nn.Identity(), example_input=lambda: example), Path("model.pt2"))


def test_out_that_cannot_be_written_is_named(monkeypatch):
    with pytest.raises(SafedistError, match=r"ends in \.pt2 or \.onnx"):
        commands.app(["export", "run", "--out", "model.pt"])
    with pytest.raises(SafedistError, match=r"cannot write toy\.py/model\.pt2"):
        export(SimpleNamespace(model=nn.Identity(), example_input=lambda: torch.ones(1)), Path("toy.py/model.pt2"))
    monkeypatch.setattr(formats, "find_spec", lambda name: name != "onnxscript")
    with pytest.raises(SafedistError, match=r"ONNX needs onnxscript\. Run: pip install 'safedist\[onnx\]'"):
        commands.app(["export", "run", "--out", "model.onnx"])


def test_ema_exports_the_average():
    with open("toy.py", "a") as code:
        code.write("\n    def example_input(self):\n        return torch.rand(1, 4, dtype=torch.float64)\n")
    assert safedist("launch", "toy.yaml", "run.max_steps=2", "run.ema_decay=0.75").status == 0
    assert safedist("export", "run", "--out", "model.pt2", "--ema").status == 0
    average, points = plain_model(1)[0], torch.randn(5, 4, dtype=torch.float64)
    for own, later in zip(average.parameters(), plain_model(2)[0].parameters(), strict=True):
        own.data = 0.75 * own.data + 0.25 * later.data
    torch.testing.assert_close(torch.export.load("model.pt2").module()(points), average(points))


def bytes_of(file):
    if file.suffix == ".onnx":
        return file.read_bytes()
    with zipfile.ZipFile(file) as archive:
        return b"".join(map(archive.read, archive.namelist()))


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_scripts_file_has_its_metadata_and_neither_the_example_nor_a_source_path(suffix):
    example, file = torch.rand(3, 64), Path("model").with_suffix(suffix)

    class Own(SafeTrainer):
        class_names = ("cat", "dog")

        def example_input(self):
            return example

        def export_metadata(self):
            return {"preprocessing": {"size": 64}}

    trainer = Own(nn.Sequential(nn.Linear(64, 2), nn.Dropout(), Faulty(None)), config=TrainerConfig(device="cpu"))
    export(trainer, str(file))
    assert trainer.model.training
    for secret in (*(row.numpy().tobytes() for row in example), b"test_export.py", b"site-packages"):
        assert secret not in bytes_of(file)
    if suffix == ".pt2":
        extra = {"metadata.json": ""}
        torch.export.load(file, extra_files=extra)
        metadata = json.loads(extra["metadata.json"])
    else:
        texts = onnxruntime.InferenceSession(file).get_modelmeta().custom_metadata_map
        metadata = {name: json.loads(text) for name, text in texts.items()}
    assert metadata == {
        "class_names": ["cat", "dog"],
        "preprocessing": {"size": 64},
        "inputs": {"input": ["N", 64]},
        "outputs": {"output": ["N", 2]},
    }
