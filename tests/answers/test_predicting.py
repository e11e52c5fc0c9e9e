"""A prediction is the same from a path, an image or an array, in Python or in files, and by any number of processes."""

import csv
import json
import os
import shutil
from contextlib import chdir
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from safedist import SafedistError
from safedist.tasks import _predicting
from safedist.tasks._answers.workers import map_in_workers
from safedist.tasks._answers.writer import Item
from safedist.tasks.depth.predict import DepthWriter
from tests.answers.photos import KEYS, SIZES, write_photos
from tests.answers.trainers import TASKS, on_one_rank, untrained
from tests.tasks.truths import read


def predict_every_way(task, sets, folder, items):
    def converted(convert):
        return [tuple(map(convert, item)) if task == "fusion" else convert(item) for item in items]

    with untrained(task, sets) as trainer:
        trainer.predict([folder / "photos"], folder)
        forms = str, Image.open, lambda path: np.asarray(Image.open(path))
        alone = [trainer.predict_step([item])[0] for item in items]
        return [trainer.predict_step(converted(form)) for form in forms], alone, trainer.predict_step([])


@pytest.mark.parametrize("task", TASKS)
def test_the_predictor_gives_what_the_files_hold(pools, sets, tmp_path, task):
    items = write_photos(tmp_path / "photos", task)
    (results, *others), alone, nothing = on_one_rank(pools, predict_every_way, task, sets, tmp_path, items)
    assert ([set(result) for result in results], nothing) == ([KEYS[task]] * len(SIZES), [])
    torch.testing.assert_close(others, [results, results], atol=0, rtol=0)
    for number, (result, (width, height)) in enumerate(zip(results, SIZES, strict=True)):
        for key in KEYS[task] & {"embedding", "depth", "fused"}:
            torch.testing.assert_close(result[key], alone[number][key], atol=1e-4, rtol=1e-4)
        if task == "reid":
            assert np.array_equal(np.load(tmp_path / "embeddings.npz")["embeddings"][number], result["embedding"])
        if task == "depth":
            assert np.asarray(Image.open(tmp_path / f"p{number}-depth.png")) == pytest.approx(
                1000 * result["depth"].double().numpy(), abs=0.5
            )
        if task == "segmentation":
            assert np.array_equal(Image.open(tmp_path / f"p{number}-labels.png"), result["classes"])
        if task == "fusion":
            saved = np.asarray(Image.open(tmp_path / f"p{number}-fused.png").convert("L"))
            # Bright colours are clipped where the luminance changes.
            assert np.median(abs(saved - 255 * result["fused"].numpy())) < 2
        for key in KEYS[task] & {"depth", "classes", "fused"}:
            assert result[key].shape == (height, width)
        if "boxes" in result:
            rows = [
                row for row in json.loads((tmp_path / "detections.json").read_text()) if row["image_id"] == f"p{number}"
            ]
            boxes = torch.tensor([row["bbox"] for row in rows], dtype=torch.float64)
            torch.testing.assert_close(
                torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1).float(), result["boxes"]
            )
            assert [(row["score"], row["category_id"]) for row in rows] == list(
                zip(result["scores"].tolist(), result["labels"].tolist(), strict=True)
            )
            assert (result["boxes"][:, 2:] <= torch.tensor([width, height])).all()


def predict_in_small_batches(task, sets, photos, out, cores):
    out.mkdir(exist_ok=True)
    with (
        untrained(task, sets) as trainer,
        mock.patch.multiple(_predicting, _LARGEST_BATCH=2, own_cores=lambda: cores),
    ):
        trainer.predict_on_all_ranks([photos], out)


@pytest.mark.parametrize("task", ["reid", "detection", "depth"])
def test_the_files_do_not_depend_on_the_ranks_or_the_cores(pools, sets, tmp_path, task):
    write_photos(tmp_path / "photos", task)
    files = []
    for ranks, cores in ((1, 1), (1, 2), (2, 1)):
        out = tmp_path / f"{ranks}-{cores}"
        pools[ranks].run(predict_in_small_batches, task, sets, tmp_path / "photos", out, cores)
        files.append({path.name: path.read_bytes() for path in out.iterdir()})
    assert files[0] == files[1] == files[2]
    assert len(files[0]) > len(SIZES)


def process_and_square(number):
    if number < 0:
        raise SafedistError("a negative number.")
    return os.getpid(), number**2


def test_workers_share_the_items_and_pass_a_refusal_on_as_it_is():
    processes, squares = zip(*map_in_workers(process_and_square, iter(range(9)), 2), strict=True)
    assert (len({*processes} - {os.getpid()}), squares) == (2, (0, 1, 4, 9, 16, 25, 36, 49, 64))
    with pytest.raises(SafedistError, match=r"^a negative number\.$"):
        list(map_in_workers(process_and_square, [1, -1], 2))


def refusals(task, sets, items):
    messages = []
    with untrained(task, sets) as trainer:
        for item in items:
            with pytest.raises(SafedistError) as caught:
                trainer.predict_step([item])
            messages.append(str(caught.value))
    return messages


def test_what_is_no_picture_is_named(pools, sets, tmp_path):
    rgb = np.zeros((8, 6, 3), np.uint8)
    bad = {
        "float32 [8, 6, 3]": rgb.astype(np.float32),
        "uint8 [3, 8, 6]": rgb.transpose(2, 0, 1),
        "uint8 [0, 6, 3]": rgb[:0],
        "Tensor": torch.tensor(rgb),
        "NoneType": None,
        "absent.jpg": tmp_path / "absent.jpg",
    }
    pairs = {"fusion takes pairs": rgb, "is 6x8, but its infrared one is 6x4": (rgb, rgb[:4, :, 0])}
    for task, cases in (("depth", bad), ("fusion", pairs)):
        messages = on_one_rank(pools, refusals, task, sets, list(cases.values()))
        assert [word in message for word, message in zip(cases, messages, strict=True)] == [True] * len(cases)


def depths(sets, path):
    with untrained("depth", sets) as trainer:
        return trainer.predict_step([path, Image.open(path), np.asarray(Image.open(path))[..., ::-1]])


def test_an_opened_photo_is_turned_as_its_file_is(pools, sets, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(write_photos(tmp_path, "depth")[0]).save(tmp_path / "turned.jpg", exif=exif)
    from_path, from_image, from_array = (
        one["depth"] for one in on_one_rank(pools, depths, sets, tmp_path / "turned.jpg")
    )
    assert (from_path.shape, from_array.shape) == ((70, 50), (50, 70))
    assert torch.equal(from_path, from_image)


def predict_into_the_set(task, folder):
    with untrained(task, folder) as trainer:
        for _ in range(2):
            (folder / task / "out").mkdir(exist_ok=True)
            trainer.predict(
                [folder / task / {"depth": "rgb", "segmentation": "rgb"}.get(task, ".")], folder / task / "out"
            )


@pytest.mark.parametrize("task", TASKS)
def test_predictions_inside_the_data_set_are_neither_data_nor_inputs(pools, sets, tmp_path, task):
    shutil.copytree(sets / task, tmp_path / task)
    settings = {"batch_size": 4, "images_per_identity": 2} if task == "reid" else {}
    before = read(task, tmp_path / task, **settings)[0].data_summary(full=True)
    on_one_rank(pools, predict_into_the_set, task, tmp_path)
    after = read(task, tmp_path / task, **settings)[0].data_summary(full=True)
    names = [path.name for path in (tmp_path / task / "out").iterdir()]
    assert (after["left_out"].pop("files that safedist wrote")["count"], after) == (len(names), before)
    assert not [name for name in names if name.count("-matches") + name.count("-boxes") > 1]


def match(sets, folder, *settings):
    with untrained("reid", sets, *settings) as trainer, chdir(folder):
        trainer.val_loader = None
        trainer.predict([Path(name) for name in ("=1+1.png", "@a.png", "-b.png")], Path())


def test_without_a_gallery_the_inputs_are_matched_only_on_request_and_their_names_stay_text(pools, sets, tmp_path):
    for name, path in zip(("=1+1.png", "@a.png", "-b.png"), write_photos(tmp_path, "reid"), strict=False):
        path.rename(tmp_path / name)
    with pytest.raises(Exception, match=r"no gallery.*trainer\.match_inputs=true"):
        on_one_rank(pools, match, sets, tmp_path)
    on_one_rank(pools, match, sets, tmp_path, "trainer.match_inputs=true")
    rows = list(csv.DictReader((tmp_path / "matches.csv").read_text().splitlines()))
    names = {"./=1+1.png", "./@a.png", "./-b.png"}
    assert {(row["query"], row["match"]) for row in rows} == {(a, b) for a in names for b in names if a != b}


def export_by_its_metadata(task, sets, item):
    with untrained(task, sets) as trainer:
        metadata = json.loads(json.dumps(trainer.export_metadata()))
        how = metadata["preprocessing"]
        resample = Image.Resampling[how["interpolation"].upper()]
        pixels = np.array(Image.open(item).resize(how["size"][::-1], resample))
        images = torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255 * how["range"][1]
        return trainer.export_step(images), trainer.predict_step([item if task == "reid" else pixels])[0]


@pytest.mark.parametrize(("task", "output", "key"), [("reid", "embeddings", "embedding"), ("depth", "depth", "depth")])
def test_the_exported_preprocessing_gives_the_predictors_result(pools, sets, tmp_path, task, output, key):
    exported, predicted = on_one_rank(pools, export_by_its_metadata, task, sets, write_photos(tmp_path, task)[0])
    torch.testing.assert_close(exported[output].squeeze(), predicted[key], atol=1e-4, rtol=1e-4)


def test_a_prediction_replaces_an_earlier_one_but_not_the_truth_beside_its_image(tmp_path):
    writer, item = DepthWriter(tmp_path, 1000), Item(tmp_path / "1.jpg", "1")
    for metres in (1.0, 2.0):
        writer.write(item, Image.new("RGB", (4, 4)), {"depth": torch.full((4, 4), metres)})
    assert Image.open(tmp_path / "1-depth.png").getextrema() == (2000, 2000)
    Image.new("I;16", (4, 4), 700).save(tmp_path / "1-depth.png")
    with pytest.raises(SafedistError, match="may be its truth"):
        writer.write(item, Image.new("RGB", (4, 4)), {"depth": torch.ones(4, 4)})
    assert Image.open(tmp_path / "1-depth.png").getextrema() == (700, 700)
