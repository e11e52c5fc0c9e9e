import copy
import json
import re
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage, stats
from torch.utils.data import DataLoader
from torchmetrics.functional.clustering import mutual_info_score
from torchmetrics.functional.image import structural_similarity_index_measure

from safedist import SafedistError, SafeTrainer, TrainerConfig
from safedist.errors import SafedistWarning
from safedist.tasks.detection.data import collate
from safedist.tasks.fusion import FusionData, FusionModel, FusionScores, FusionTrainer
from safedist.tasks.fusion.balance import aligned_sum
from safedist.tasks.fusion.losses import fusion_losses
from safedist.tasks.fusion.model import brightness
from tests.run_folder import log_of
from tests.tasks.boxes import NAMES, SCENES, write_voc, write_yolo
from tests.tasks.detectors import TINY, manual, run_manual, tiny_model, value
from tests.tasks.runs import build

SIZE = (64, 64)


def add_infrared(root, visible, infrared, mode="L"):
    """The infrared image is the visible one's blue channel, under another extension."""
    for path in list(root.rglob("*.png")):
        twin = root.joinpath(*(infrared if part == visible else part for part in path.relative_to(root).parts))
        twin.parent.mkdir(parents=True, exist_ok=True)
        Image.open(path).getchannel("B").convert(mode).save(twin.with_suffix(".BMP"))
    return root


def write_msrs(root):
    return add_infrared(write_yolo(root, images="{}/vi", labels="{}/labels"), "vi", "ir")


def write_m3fd(root):
    (write_voc(root) / "JPEGImages").rename(root / "Vis")
    return add_infrared(root, "Vis", "Ir", mode="RGB")


def write_llvip(root):
    return add_infrared(write_yolo(root, images="visible/{}"), "visible", "infrared")


@pytest.mark.parametrize("write_set", [write_msrs, write_m3fd, write_llvip])
def test_pairs_are_found_and_augmented_as_one(tmp_path, write_set):
    data = FusionData(write_set(tmp_path / "rgb"), size=SIZE, zoom=(0.5, 2))
    assert data.class_names == NAMES
    for split, loader in (("train", data.train_loader), ("val", data.val_loader)):
        assert [len(record.labels) for record in loader.dataset.records] == [len(o) for _, o in SCENES[split].values()]
        for batch in loader:
            assert torch.equal(batch["images"][:, 3], batch["images"][:, 2])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: (root / "train/ir/a1.BMP").unlink(), "vi/a1.png has no infrared image"),
        (lambda root: (root / "train/vi/a2.png").unlink(), "ir/a2.BMP has no visible image"),
        (lambda root: Image.new("L", (9, 8)).save(root / "val/ir/b3.BMP"), "b3.png is 64x64, but .*b3.BMP is 9x8"),
        (lambda root: Image.new("L", SIZE).save(root / "val/ir/b3.png"), "b3.png could go with"),
    ],
)
def test_broken_pair_is_named(tmp_path, spoil, message):
    spoil(write_msrs(tmp_path))
    with pytest.raises(SafedistError, match=message):
        FusionData(tmp_path)


def test_folder_without_cameras_is_named(tmp_path):
    with pytest.raises(SafedistError, match="no folders of visible and infrared"):
        FusionData(write_yolo(tmp_path))


def random_images():
    torch.manual_seed(0)
    sources = torch.randint(256, (2, 2, 24, 32)).double() / 255
    return (255 * (0.5 * sources[:, :1] + 0.3 * sources[:, 1:])).round() / 255, sources


def reference_ssim(fused, sources):
    return structural_similarity_index_measure(fused.expand_as(sources), sources, data_range=1.0).item()


def test_losses_equal_scipy_and_torchmetrics():
    fused, sources = random_images()
    targets = [{"boxes": torch.tensor([[2.0, 3, 10, 20], [8, 0, 30, 5]])}, {"boxes": torch.zeros(0, 4)}]
    losses = fusion_losses(fused, sources, targets, box_weight=3)

    ours, visible, infrared = fused[:, 0].numpy(), sources[:, 0].numpy(), sources[:, 1].numpy()
    edges = [np.stack([ndimage.laplace(x)[1:-1, 1:-1] for x in images]) for images in (ours, visible, infrared)]
    # Edges of equal strength and opposite sign may go either way.
    stronger = np.where(abs(edges[1]) >= abs(edges[2]), edges[1], edges[2])
    intensity = abs(ours - (visible + infrared) / 2)
    for window in (np.s_[0, 3:20, 2:10], np.s_[0, 0:5, 8:30]):
        intensity[window] = 3 * abs(ours - np.maximum(visible, infrared))[window]
    assert losses["ssim"].item() == pytest.approx(1 - reference_ssim(fused, sources))
    assert losses["laplacian"].item() == pytest.approx(abs(edges[0] - stronger).mean(), rel=2e-3)
    assert losses["intensity"].item() == pytest.approx(intensity.mean())


def test_scores_equal_scipy_and_torchmetrics():
    fused, sources = random_images()
    box = {"boxes": torch.tensor([[0.0, 0, 5, 5]]), "labels": torch.tensor([1]), "scores": torch.ones(1)}
    metric = FusionScores(NAMES)
    metric.update([box] * 2, [box] * 2, list(fused[:, 0]), list(sources))
    scores = {name: score.item() for name, score in metric.compute().items()}

    levels = (255 * torch.cat([fused, sources], dim=1)).round().long().flatten(2)
    entropy = np.mean([stats.entropy(np.bincount(image[0]), base=2) for image in levels])
    information = sum(mutual_info_score(image[0], source) for image in levels for source in image[1:]) / 2 / np.log(2)
    expected = {"ssim": reference_ssim(fused, sources), "entropy": entropy, "mutual_information": float(information)}
    assert scores == pytest.approx(expected | dict.fromkeys(["ap", "ap50", "ap75", "ap/red"], 1), rel=1e-5)


def paper_update(gradients):
    """G B 1, by the singular values of G where the paper takes the eigenvalues of its Gram matrix."""
    left, values, right = torch.linalg.svd(gradients.T.double(), full_matrices=False)
    return values.min() * (left @ right).sum(dim=1)


@pytest.mark.parametrize("ratio", [1, 1e-4])
def test_update_is_the_papers(ratio):
    torch.manual_seed(0)
    gradients = torch.randn(2, 50) * torch.tensor([[1], [ratio]])
    update, cosine = aligned_sum(gradients)
    torch.testing.assert_close(update / ratio, paper_update(gradients).float() / ratio)
    assert cosine == pytest.approx(torch.cosine_similarity(*gradients.double(), dim=0).item(), abs=1e-6)


@pytest.mark.parametrize(
    ("gradients", "expected"),
    [([[0.0, 0], [3, 4]], [3, 4]), ([[0.0, 0], [0, 0]], [0, 0]), ([[3.0, 4]], [3, 4]), ([[], []], [])],
)
def test_task_without_gradient_leaves_the_other(gradients, expected):
    update, cosine = aligned_sum(torch.tensor(gradients))
    assert (update.tolist(), cosine) == (pytest.approx(expected), None)


def test_overflow_is_passed_on():
    assert not aligned_sum(torch.tensor([[torch.inf, 1], [1, 2]]))[0].isfinite().all()


def beside_plain_loop(samples, out):
    """A plain step, then a balanced one that leaves a rank idle. Gives the plain loop's cosine."""
    model = tiny_model(FusionModel).double()
    plain = copy.deepcopy(model)
    loader = DataLoader(samples, batch_sampler=[[0, 1, 2, 4], [2, 3]], collate_fn=collate)
    config = TrainerConfig(max_epochs=1, device="cpu", output_dir=out, log_every=1)
    classes = {"size": SIZE, "class_names": NAMES, "category_ids": [0, 1]}
    FusionTrainer(model, torch.optim.SGD(model.parameters(), 0.01), loader, config, balance_every=2, **classes).fit()

    optimizer = torch.optim.SGD(plain.parameters(), 0.01)
    shared = [*plain.backbone.parameters(), *plain.pyramid.parameters()]
    for balanced, batch in zip((False, True), loader, strict=True):
        fused, detection = plain(batch["images"], batch["targets"])
        fusion = fusion_losses(fused, brightness(batch["images"], torch.float64), batch["targets"], 5.0)
        tasks = [sum(map(value, terms.values())) for terms in (detection, fusion)]
        rows = [torch.autograd.grad(task, shared, retain_graph=True, allow_unused=True) for task in tasks]
        both = [index for index in range(len(shared)) if all(row[index] is not None for row in rows)]
        matrix = torch.stack([torch.cat([row[index].flatten() for index in both]) for row in rows])
        optimizer.zero_grad()
        sum(tasks).backward()
        if balanced:
            for index, part in zip(both, paper_update(matrix).split([shared[i].numel() for i in both]), strict=True):
                shared[index].grad = part.view(shared[index].shape)
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=1e-9, rtol=0)
    return torch.cosine_similarity(*matrix, dim=0).item()


def test_three_ranks_balance_as_a_plain_loop(pools, tmp_path):
    dataset = FusionData(write_msrs(tmp_path / "data"), size=SIZE).train_loader.dataset
    cosine, *_ = pools[3].run(beside_plain_loop, [dataset[index] for index in range(5)], tmp_path / "run")
    lines = log_of(tmp_path / "run")
    assert [line["task_cosine"] for line in lines if "task_cosine" in line] == [pytest.approx(cosine, abs=1e-6)]


def test_each_loss_reaches_the_shared_layers_and_its_own_head_only(tmp_path):
    report = build("fusion/small", write_msrs(tmp_path), *TINY, f"run.output_dir={tmp_path}/run").check().as_dict()
    assert report["findings"] == []
    assert len(report["terms"]) == 6
    for column, term in enumerate(report["terms"]):
        reached = {row["module"].split(".")[0] for row in report["rows"] if row["cells"][column] != "none"}
        assert reached == {"backbone", "pyramid", "decoder" if term.startswith("fusion/") else "detector"}


@pytest.mark.parametrize("option", ["run.precision=bf16", "run.precision=fp16", "trainer.fusion_weight=0"])
def test_balanced_steps_stay_finite(tmp_path, option):
    options = [*TINY, option, "run.max_steps=8", "run.unused_parameters=ignore", f"run.output_dir={tmp_path}/run"]
    trainer = build("fusion/small", write_msrs(tmp_path / "data"), *options)
    before = next(trainer.model.backbone.parameters()).clone()
    assert np.isfinite(list(trainer.fit().values())).all()
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())
    assert not torch.equal(next(trainer.model.backbone.parameters()), before)


def test_full_size_recipe_trains_and_predicts_from_infrared_files(tmp_path):
    root = write_m3fd(tmp_path / "data")
    with warnings.catch_warnings():
        warnings.simplefilter("error", SafedistWarning)
        trainer = build("fusion/m3fd", root, *TINY, "run.max_steps=2", f"run.output_dir={tmp_path}/run")
        assert {"ap", "ap50", "ssim", "entropy", "mutual_information"} <= set(trainer.fit())

    trainer.model.eval()
    with torch.no_grad():
        trainer.predict([root / "Ir"], tmp_path)
    assert_validation_pairs_are_fused(tmp_path)


def test_manuals_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "new-pairs").symlink_to(write_msrs(tmp_path / "my-pairs") / "val")
    assert set(run_manual("fusion.md", steps=2)) == {"launch", "predict", "check"}
    assert_validation_pairs_are_fused(tmp_path / "fused")


def test_manuals_trainer_takes_the_papers_step(tmp_path):
    model, gradients = torch.nn.Linear(3, 1, bias=False), torch.tensor([[1.0, 2, 0], [0, 1, 1], [-4, 0, 1]])
    (code,) = re.findall(r"(?s)```python\n(.*?)```", manual("fusion.md"))
    names = {"SafeTrainer": SafeTrainer}
    exec(code.replace("...", "boxes, classes, fusion = self.model(batch[0])[:, 0]"), names)
    before, config = model.weight.clone(), TrainerConfig(max_steps=1, device="cpu", output_dir=tmp_path)
    names["TwoTasks"](model, torch.optim.SGD(model.parameters(), 1), DataLoader([gradients]), config).fit()
    expected = paper_update(torch.stack([gradients[0] + gradients[1], gradients[2]]))
    torch.testing.assert_close((before - model.weight)[0], expected.float())


def assert_validation_pairs_are_fused(out):
    for stem, (size, _) in SCENES["val"].items():
        assert Image.open(out / f"{stem}-fused.png").size == Image.open(out / f"{stem}-boxes.jpg").size == size
    red, _, blue = Image.open(out / "b1-fused.png").getpixel((50, 30))
    assert red > blue + 100
    assert {row["image_id"] for row in json.loads((out / "detections.json").read_text())} >= set(SCENES["val"])


def test_msrs_has_its_published_counts(real_data):
    data = FusionData(real_data("fusion-msrs"))
    labels = np.concatenate(
        [r.labels for loader in (data.train_loader, data.val_loader) for r in loader.dataset.records]
    )
    assert dict(zip(data.class_names, np.bincount(labels), strict=True)) == {"person": 116, "bicycle": 10, "car": 33}
