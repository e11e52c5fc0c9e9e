"""Pictures that are given to `log`, and the report of a run that is still going."""

import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from safedist import SafedistError, TrainerConfig
from safedist._parallel.forward_pass import current_pass
from safedist._reporting import reporter
from safedist._reporting.journal import Journal
from safedist._reporting.pictures import PictureLog, as_batch, name_in, to_png
from tests.training.cases import Case, CaseTrainer

RGB = np.arange(6 * 8 * 3, dtype=np.uint8).reshape(6, 8, 3)
CHANNELS_FIRST, GREY = torch.from_numpy(RGB).permute(2, 0, 1), RGB[..., :1].repeat(3, 2)
MARKUP = "../<b>seen</b>"


def pixels(png):
    return np.asarray(Image.open(io.BytesIO(png)))


def drawn(value):
    return pixels(to_png("name", as_batch(value)))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (CHANNELS_FIRST, RGB),
        ((CHANNELS_FIRST / 255).requires_grad_(), RGB),
        (CHANNELS_FIRST[None].double() / 255, RGB),
        (CHANNELS_FIRST[0], GREY),
        (CHANNELS_FIRST[:1], GREY),
        (torch.from_numpy(RGB), RGB),
        (RGB[::-1], RGB[::-1]),
        (CHANNELS_FIRST.numpy() / 255, RGB),
        (Image.fromarray(RGB), RGB),
        (Image.fromarray(RGB[..., 0]), GREY),
        (torch.zeros(4, 6, 8), np.full_like(RGB, 255)),
    ],
)
def test_each_kind_of_picture_keeps_its_pixels(value, expected):
    assert np.array_equal(drawn(value), expected)


def test_other_ranges_are_stretched_and_a_batch_becomes_a_grid():
    depths = torch.tensor([[-1, 0], [4, torch.nan]], dtype=torch.bfloat16)
    assert drawn(depths)[..., 0].tolist() == [[0, 51], [255, 0]]
    grid = drawn(torch.arange(100, dtype=torch.uint8).reshape(100, 1, 1, 1).expand(100, 3, 6, 8))
    assert grid[::8, ::10, 0].flatten().tolist() == list(range(16))
    assert drawn(torch.zeros(4096, 16)).shape == (1024, 4, 3)


@pytest.mark.parametrize("shape", [[5], [5, 1], [2, 8, 8], [2, 3, 4], [2, 5, 8, 8], [1, 1, 3, 8, 8]], ids=str)
def test_a_tensor_that_is_no_picture_is_named(shape):
    with pytest.raises(SafedistError, match=r"log\('maps', ...\) needs one number or a picture") as caught:
        Journal().log("maps", torch.zeros(shape), 0, 1)
    assert f"Tensor of shape {shape}" in str(caught.value)


class Drawing(CaseTrainer):
    def compute_loss(self, batch):
        if self.rank == self.world_size - 1:
            canvas = torch.full((6, 8), self.case.shade + self.step, dtype=torch.uint8, device=self.device)
            self.log(MARKUP if current_pass().mode == "real" else "rehearsed", canvas)
            canvas.zero_()
        return super().compute_loss(batch)


def fit(folder, shade, resume=None, **settings):
    """Gives the report as it was after each step."""
    case, pages = Case(output_dir=folder, log_every=1, checkpoint_every=2, trackers=["tensorboard"], **settings), []
    case.shade, page = shade, folder / "report.html"
    trainer = case.trainer(Drawing)
    trainer.after_step(lambda: pages.append(page.read_text() if page.exists() else ""))
    trainer.after_epoch(lambda: trainer.log("epochs", np.full((6, 8), 200 + trainer.rank, np.uint8)))
    trainer.fit(resume)
    return pages


def shades(folder):
    return {
        name_in(history[max(history)]): {step: pixels(path.read_bytes())[0, 0, 0] for step, path in history.items()}
        for history in PictureLog(folder / "logged_pictures").histories()
    }


def test_pictures_of_any_rank_reach_the_report_and_tensorboard_and_follow_a_resume(pools, tmp_path):
    run = tmp_path / "run"
    pages = pools[2].run(fit, run, 10, steps=4)[0]
    assert "step 1</figcaption>" in pages[1]
    assert shades(run) == {MARKUP: {1: 10, 2: 11, 3: 12, 4: 13}, "epochs": {4: 200}}

    pools[2].run(fit, run, 50, run / "checkpoints/step-00000002", steps=3)
    assert shades(run) == {MARKUP: {1: 10, 2: 11, 3: 52}}
    events = EventAccumulator(str(run / "tensorboard")).Reload().Images(MARKUP)
    assert {event.step: pixels(event.encoded_image_string)[0, 0, 0] for event in events} == {1: 10, 2: 11, 3: 52}
    page = (run / "report.html").read_text()
    assert (page.count("<img"), "../&lt;b&gt;seen&lt;/b&gt;" in page, MARKUP in page) == (3, True, False)
    assert list(tmp_path.iterdir()) == [run]


def test_a_long_run_keeps_a_few_pictures_from_all_of_its_course(tmp_path):
    log = PictureLog(tmp_path)
    for step in range(1, 301):
        log.add(step, "name", b"")
    (history,) = log.histories()
    assert (len(history), min(history), max(history)) == (24, 1, 300)
    assert np.diff(list(history)).max() <= 2 * 300 / 22


@pytest.mark.parametrize(("cost", "least", "most"), [(0.001, 99, 100), (2.0, 5, 6)])
def test_rewriting_the_report_takes_a_hundredth_of_the_time_at_most(tmp_path, monkeypatch, cost, least, most):
    clock = SimpleNamespace(seconds=0.0, writes=0)

    def write_report(folder):
        clock.seconds, clock.writes = clock.seconds + cost, clock.writes + 1

    monkeypatch.setattr(reporter, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    monkeypatch.setattr(reporter, "write_report", write_report)
    run = reporter.Reporter(TrainerConfig(output_dir=tmp_path), None)
    for step in range(1000):
        clock.seconds += 1.001
        run.refresh_report(step)
    assert least <= clock.writes <= most
