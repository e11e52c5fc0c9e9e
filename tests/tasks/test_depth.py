"""Depth: files, crops, the loss and the scores, against NumPy and a plain loop."""

import gc
import itertools
import time

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

from safedist import SafedistError, TrainerConfig
from safedist.errors import SafedistWarning
from safedist.tasks.depth import DepthData, DepthModel, DepthScores, DepthTrainer
from safedist.tasks.depth.losses import scale_invariant_loss
from tests.tasks.drawn import blocks, save, write_set
from tests.tasks.runs import beside_plain_loop, build, fit_and_predict

TINY_MODEL = ["model.backbone=test_resnet", "model.pretrained=false", "model.channels=8"]
TINY = [*TINY_MODEL, "data.size=[48,64]", "data.train_size=[40,56]", "data.batch_size=4"]


def millimetres(seed, shape=(48, 64)):
    return blocks([0, 100, 700, 1500, 2500, 4000, 9999, 10_000, 65_535], shape, seed, np.uint16)


@pytest.fixture
def root(tmp_path):
    val = [millimetres(10), millimetres(11, (60, 90)), np.zeros((48, 64), np.uint16), millimetres(12, (50, 40))]
    return write_set(tmp_path / "set", [millimetres(seed) for seed in range(5)], val, suffix=" 518.8579")


def numpy_scores(pairs, low, high):
    rows = []
    for estimate, truth in pairs:
        valid = (truth > low) & (truth < high)
        if not valid.any():
            continue
        p, t = estimate[valid].clip(1e-3, high), truth[valid]
        d, worst = np.log(p) - np.log(t), np.maximum(p / t, t / p)
        rows.append(
            {
                "abs_rel": np.mean(abs(p - t) / t),
                "sq_rel": np.mean((p - t) ** 2 / t),
                "rmse": np.sqrt(np.mean((p - t) ** 2)),
                "rmse_log": np.sqrt(np.mean(d**2)),
                "log10": np.mean(abs(np.log10(p) - np.log10(t))),
                "silog": np.sqrt(np.mean(d**2) - np.mean(d) ** 2),
                "d1": np.mean(worst < 1.25),
                "d2": np.mean(worst < 1.5625),
                "d3": np.mean(worst < 1.953125),
            }
        )
    return {key: np.mean([row[key] for row in rows]) for key in rows[0]}


def first_truth(data):
    return data.val_loader.dataset[0][1].numpy()


def test_scores_are_means_over_the_images_that_have_depth():
    random = np.random.default_rng(0)
    truths = random.uniform(0.5, 9, (4, 20, 30)) * (random.random((4, 20, 30)) < [[[0.9]], [[0.1]], [[0]], [[0.5]]])
    estimates = random.uniform(-1, 12, truths.shape)
    scores = DepthScores(max_depth=10)
    scores.update(torch.tensor(estimates[:3]), torch.tensor(truths[:3]))
    scores.update(torch.tensor(estimates[3:]), torch.tensor(truths[3:]))
    expected = numpy_scores(zip(estimates, truths, strict=True), 0, 10)
    assert {key: value.item() for key, value in scores.compute().items()} == pytest.approx(expected, abs=1e-12)


def test_no_depth_at_all_gives_a_warning_and_no_scores():
    scores = DepthScores()
    scores.update(torch.ones(1, 4, 4), torch.zeros(1, 4, 4))
    with pytest.warns(SafedistWarning, match="no validation image has a valid depth"):
        assert scores.compute() == {}


@pytest.mark.parametrize("truth", [0.0, 2.0], ids=["no-valid-pixel", "perfect"])
def test_a_batch_with_nothing_to_learn_gives_zero_loss_and_gradient(truth):
    estimate = torch.full((2, 4, 4), 2.0, requires_grad=True)
    loss = scale_invariant_loss(estimate, torch.full((2, 4, 4), truth))
    loss.backward()
    assert loss.item() == pytest.approx(0)
    assert not estimate.grad.any()


def plain_loss(model, images, truth):
    depth = F.interpolate(model(images), truth.shape[1:], mode="bilinear")[:, 0]
    d = depth[truth > 0].log() - truth[truth > 0].log()
    return 10 * ((d**2).mean() - 0.85 * d.mean() ** 2).sqrt()


def train_beside_plain_loop(out):
    torch.manual_seed(0)
    images = torch.randn(10, 3, 64, 64, dtype=torch.float64)
    truth = (torch.rand(10, 64, 64, dtype=torch.float64) * 8 + 1) * (torch.rand(10, 64, 64) < torch.rand(10, 1, 1))
    truth[:2] = 0  # Rank 0 has no valid pixel in the first batch, and the last batch has only two samples.
    model = DepthModel("test_resnet", pretrained=False, channels=8)
    return beside_plain_loop(DepthTrainer, model, list(zip(images, truth, strict=True)), 4, plain_loss, out)


def test_training_equals_a_plain_loop(ranks, tmp_path):
    for difference, warned in ranks.run(train_beside_plain_loop, tmp_path):
        assert difference < 1e-9
        assert warned == []


def test_scores_on_three_ranks_are_those_of_the_predicted_files(pools, root, tmp_path):
    scores = pools[3].run(fit_and_predict, "depth/small", root, tmp_path, *TINY, "run.max_steps=2")

    pairs = []
    for number in range(4):
        estimate, truth = Image.open(tmp_path / f"val{number}-depth.png"), Image.open(root / f"maps/val{number}.png")
        assert (estimate.mode, estimate.size) == ("I;16", truth.size)
        assert Image.open(tmp_path / f"val{number}-colour.jpg").size == (2 * truth.width, truth.height)
        pairs.append((np.asarray(estimate) / 1000, np.asarray(truth) / 1000))
    # The files are rounded to millimetres.
    assert scores[0] == pytest.approx(numpy_scores(pairs, 0.1, 10), abs=1e-3)
    assert scores[0] == scores[1] == scores[2]


def test_depth_at_either_end_of_the_range_is_invalid(tmp_path):
    stored = np.resize(np.array([0, 100, 101, 9999, 10_000, 65_535], np.uint16), (48, 60))
    data = DepthData(write_set(tmp_path, [stored], [stored]), size=(48, 64))
    assert first_truth(data)[0, :6] == pytest.approx([0, 0, 0.101, 9.999, 0, 0])


def test_another_sensor_has_its_own_scale_and_range(tmp_path):
    stored = np.resize(np.array([1000, 2500, 15_000, 20_000], np.uint16), (48, 60))
    data = DepthData(
        write_set(tmp_path, [stored], [stored]), size=(48, 64), depth_scale=5000, min_depth=0.3, max_depth=4
    )
    assert first_truth(data)[0, :4] == pytest.approx([0, 0.5, 3, 0])


def test_nyu_crop(tmp_path):
    stored = np.full((480, 640), 2000, np.uint16)
    data = DepthData(write_set(tmp_path, [stored], [stored]), size=(48, 64), eval_crop="nyu")
    rows, columns = first_truth(data).nonzero()
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (45, 470, 41, 600)
    assert data.train_loader.dataset[0][1].all()


def test_nyu_trains_without_its_blank_border_and_is_scored_on_whole_frames(tmp_path):
    stored = np.random.default_rng(0).integers(200, 9000, (480, 640), np.uint16)
    root = write_set(tmp_path, [stored], [stored])
    data = DepthData(root, train_crop="nyu", train_size=(427, 565), flip=False, colour_jitter=0)
    image, truth = data.train_loader.dataset[0]
    box = (43, 45, 608, 472)
    np.testing.assert_array_equal(image.permute(1, 2, 0), Image.open(root / "rgb/train0.png").crop(box))
    np.testing.assert_array_equal((1000 * truth).round(), Image.fromarray(stored).crop(box))
    assert first_truth(data).shape == (480, 640)


def test_garg_crop_is_taken_on_the_whole_frame_before_the_benchmark_crop(tmp_path):
    stored = np.full((375, 1242), 2000, np.uint16)
    root = write_set(tmp_path, [stored], [stored])
    data = DepthData(root, train_size=(32, 32), eval_crop="garg", benchmark_crop=True)
    image, truth = data.val_loader.dataset[0]
    rows, columns = truth.numpy().nonzero()
    assert (rows.min() + 23, rows.max() + 23, columns.min() + 13, columns.max() + 13) == (153, 370, 44, 1196)
    red = np.asarray(Image.open(root / "rgb/val0.png"))[23:, 13:1229, 0]
    np.testing.assert_array_equal(image[0], red)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eval_crop": "nyu"}, r"val0\.png is 64x48.*data\.eval_crop=null"),
        ({"train_crop": "nyu"}, r"train0\.png is 64x48.*data\.train_crop=null"),
        ({"benchmark_crop": True}, r"train0\.png is 64x48.*data\.benchmark_crop=false"),
        ({"depth_scale": 1}, r"no map in .*train\.txt has a depth between 0\.1 and 10 m.*data\.depth_scale"),
        ({"min_depth": 10}, r"data\.min_depth \(10\).*data\.max_depth \(10\)"),
        ({"size": None}, r"data\.size and data\.train_size"),
        ({"zoom": (2, 1)}, r"data\.zoom"),
    ],
)
def test_settings_that_do_not_fit_are_refused_at_the_start(root, options, message):
    with pytest.raises(SafedistError, match=message):
        DepthData(root, **{"size": (48, 64), **options})


@pytest.mark.parametrize("shape", [(48, 64), (48, 64, 3)], ids=["grey", "colour"])
def test_an_8_bit_depth_file_is_refused_by_name(root, shape):
    save(root / "maps/train3.png", np.full(shape, 200, np.uint8))
    with pytest.raises(SafedistError, match=r"train3\.png is not a 16-bit depth map"):
        list(DepthData(root, size=(48, 64), batch_size=1).train_loader)


def fit(*recipe):
    trainer = build(*recipe)
    return trainer.fit(), trainer.step


@pytest.mark.parametrize(
    ("recipe", "shape", "scale", "slash"), [("nyu_r50", (480, 640), 1000, "/"), ("kitti_r50", (375, 1242), 256, "")]
)
def test_a_full_size_recipe_trains_and_scores_its_own_layout(pools, tmp_path, recipe, shape, scale, slash):
    maps = [blocks([0, 2 * scale, 5 * scale], shape, seed, np.uint16) for seed in range(2)]
    write_set(tmp_path, maps, maps[:1])
    (tmp_path / "val.txt").write_text(f"{slash}rgb/val0.png {slash}maps/val0.png 721.5\nrgb/train0.png None 721.5\n")
    settings = [*TINY_MODEL, "data.batch_size=2", "run.max_epochs=1", f"run.output_dir={tmp_path / 'run'}"]

    [(scores, steps)] = pools[1].run(fit, f"depth/{recipe}", tmp_path, *settings)

    assert steps == 1
    assert len(scores) == 9
    assert np.isfinite(list(scores.values())).all()


def lasting_files(process):
    """The watchdog opens one for a moment, four times a second."""
    return min(time.sleep(0.01) or process.num_fds() for _ in range(5))


class Watched(DepthTrainer):
    """Notes what the process holds, between one validation and the next."""

    def train_step(self, batches):
        if self.step in (40, 199):
            gc.collect()
            process = psutil.Process()
            self.held.append((process.memory_info().rss, process.num_threads(), lasting_files(process)))
        super().train_step(batches)

    def eval_step(self, batch):
        self.validated.add(self.step)
        super().eval_step(batch)


def validate_at_every_step(root, out):
    data = DepthData(root, size=(32, 32), batch_size=4, val_batch_size=2)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 1, 3), torch.nn.Softplus())
    config = TrainerConfig(max_steps=200, eval_every=1, checkpoint_every=200, device="cpu", output_dir=out)
    optimizer = torch.optim.Adam(model.parameters())
    metrics = {"scores": DepthScores()}
    trainer = Watched(model, optimizer, data.train_loader, config, val_loader=data.val_loader, metrics=metrics)
    trainer.held, trainer.validated = [], set()
    trainer.fit()
    return trainer.held, len(trainer.validated)


@pytest.mark.long
def test_200_validations_leave_memory_threads_and_files_flat(pools, root, tmp_path):
    for (early, late), validations in pools[2].run(validate_at_every_step, root, tmp_path / "run"):
        assert validations == 200
        # Keeping each validation's images would add 10 MB.
        assert late[0] - early[0] < 4 * 2**20
        assert late[1:] == early[1:]


def test_real_frames_have_the_published_range(real_data):
    data = DepthData(real_data("depth-rgbd"), size=(48, 64))
    assert (len(data.train_loader.dataset), len(data.val_loader.dataset)) == (42, 12)
    depth = torch.cat([truth[truth > 0] for _, truth in itertools.chain(*data.val_loader)])
    assert 0.433 <= depth.min() < depth.max() <= 7.431
