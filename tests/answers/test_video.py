"""`predict` on a video gives each frame's own prediction, and holds only a few frames at a time."""

import csv
import json
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from safedist import SafedistError
from safedist.tasks import _predicting
from safedist.tasks._answers import video
from tests.answers.trainers import TASKS, on_one_rank, untrained

av = pytest.importorskip("av")
DRAWINGS = {"reid": "matches", "detection": "boxes", "fusion": "boxes", "depth": "colour", "segmentation": "overlay"}


def write_video(path, count, size=(65, 48), seed=0):
    """Without loss, so that its frames are known."""
    frames = np.random.default_rng(seed).integers(0, 255, (count, size[1], size[0], 3), np.uint8)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", 12)
        stream.width, stream.height, stream.pix_fmt = *size, "bgr0"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return list(frames)


def predict_video(task, sets, paths, frames, out):
    with (
        untrained(task, sets) as trainer,
        mock.patch.multiple(_predicting, _LARGEST_BATCH=2, own_cores=lambda: 2),
    ):
        trainer.predict_on_all_ranks(paths, out)
        return trainer.predict_step(frames)


@pytest.mark.parametrize("task", TASKS)
def test_each_frame_gets_its_own_prediction(pools, sets, tmp_path, task):
    paths, frames = [tmp_path / "clip.mkv"], write_video(tmp_path / "clip.mkv", 5)
    if task == "fusion":
        paths.insert(0, tmp_path / "clip_thermal.mkv")
        frames = list(zip(frames, write_video(paths[0], 5, seed=1), strict=True))
    results = on_one_rank(pools, predict_video, task, sets, paths, frames, tmp_path)

    with av.open(str(tmp_path / f"clip-{DRAWINGS[task]}.mp4")) as container:
        drawn = list(container.decode(video=0))
        assert (len(drawn), container.streams.video[0].average_rate) == (5, 12)
    if task == "reid":
        assert np.array_equal(
            np.load(tmp_path / "clip-embeddings.npy"), torch.stack([one["embedding"] for one in results])
        )
        queries = {row["query"] for row in csv.DictReader((tmp_path / "matches.csv").read_text().splitlines())}
        assert queries == {f"{paths[0]}#{number}" for number in range(5)}
    for number, result in enumerate(results):
        if "scores" in result:
            rows = json.loads((tmp_path / "detections.json").read_text())
            assert [row["score"] for row in rows if row["frame"] == number] == result["scores"].tolist() != []
            assert (drawn[number].width, drawn[number].height) == (65, 48)
        if task == "segmentation":
            assert np.array_equal(Image.open(tmp_path / f"clip/{number:06}-labels.png"), result["classes"])
        if task == "depth":
            saved = np.asarray(Image.open(tmp_path / f"clip/{number:06}-depth.png"))
            assert saved == pytest.approx(1000 * result["depth"].double().numpy(), abs=0.5)


def most_frames_held(sets, path, out):
    read, held, read_frames, write_frames = [0], [], video.read_frames, video.write_frames

    def counted(path):
        for read[0], frame in enumerate(read_frames(path), start=1):
            yield frame

    def watched(frames, *rest):
        write_frames((held.append(read[0] - number) or frame for number, frame in enumerate(frames)), *rest)

    with mock.patch.multiple(video, read_frames=counted, write_frames=watched):
        predict_video("segmentation", sets, [path], [], out)
    return len(held), max(held)


def test_a_long_video_is_not_held_in_memory(pools, sets, tmp_path):
    write_video(tmp_path / "long.mkv", 40, (16, 16))
    count, most = on_one_rank(pools, most_frames_held, sets, tmp_path / "long.mkv", tmp_path)
    # Two batches of two wait for each of the two workers, and one is being written.
    assert (count, most) == (40, 10)


def test_frames_are_turned_as_a_player_turns_them(tmp_path):
    pixels = np.zeros((32, 64, 3), np.uint8)
    pixels[:16, :16] = 255
    with av.open(str(tmp_path / "phone.mp4"), "w") as container:
        stream = container.add_stream("libx264", 12)
        stream.width, stream.height = 64, 32
        stream.set_display_rotation(90)
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")), *stream.encode()])
    (frame,) = video.read_frames(tmp_path / "phone.mp4")
    # A quarter turn against the clock takes the top left corner to the bottom left.
    assert (frame.size, frame.convert("L").getpixel((4, 60)) > 200) == ((32, 64), True)


@pytest.mark.parametrize("content", [b"", b"some notes\n" * 50])
def test_a_file_that_is_no_video_is_named(tmp_path, content):
    (tmp_path / "notes.mp4").write_bytes(content)
    with pytest.raises(SafedistError, match=r"notes\.mp4 is no video"):
        video.frame_rate(tmp_path / "notes.mp4")


def test_without_pyav_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(SafedistError, match=r"safedist\[video\]"):
        video.frame_rate(tmp_path / "clip.mp4")
