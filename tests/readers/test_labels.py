"""What labelling tools mean by their files, and the questions that only the user can answer."""

import itertools
import json
import shutil

import numpy as np
import pytest
import torch

from safedist import SafedistError
from safedist.tasks.depth.pictures import depth_map
from safedist.tasks.detection.metrics import DetectionScores
from tests.tasks import boxes, layouts
from tests.tasks.layouts import portrait, save, write
from tests.tasks.truths import read

BLANK = np.zeros((160, 200, 3), np.uint8)


def summary(task, root, **settings):
    return read(task, root, **settings)[0].data_summary(full=True)


def shape(label, group, left, top, right, bottom):
    points = [[left, top], [right, top], [right, bottom], [left, bottom]]
    return {"label": label, "group_id": group, "points": points, "shape_type": "polygon"}


def test_labelme_groups_are_objects_and_ignored_regions_no_class(tmp_path):
    shapes = [
        *(shape("bench", 0, 10, 60, 60, 100), shape("bench", 0, 90, 62, 140, 104), shape("bench", 1, 1, 1, 5, 5)),
        *(shape("walker", 0, 62, 20, 88, 110), shape("walker", None, 6, 6, 9, 9), shape("walker", None, 7, 7, 9, 9)),
        shape("__ignore__", None, 150, 2, 190, 42),
    ]
    for name in "12":
        save(tmp_path / f"{name}.png", BLANK)
        write(tmp_path / f"{name}.json", [json.dumps({"shapes": shapes})])
    data, _ = read("detection", tmp_path)
    target = data.val_loader.dataset[0]["targets"]
    objects = [[10, 60, 140, 104], [1, 1, 5, 5], [62, 20, 88, 110], [6, 6, 9, 9], [7, 7, 9, 9]]
    assert (data.class_names, target["boxes"][~target["crowds"]].tolist()) == (["bench", "walker"], objects)

    # The surest detections lie in the ignored region, and cost nothing.
    found = torch.tensor([[160, 10, 170, 20]] * 2 + objects), torch.tensor([0, 1, 0, 0, 1, 1, 1]), -torch.arange(7.0)
    scores = DetectionScores(data.class_names)
    scores.update([dict(zip(("boxes", "labels", "scores"), found, strict=True))], [target])
    assert scores.compute()["ap"] == pytest.approx(1)

    labels = read("segmentation", tmp_path)[0].val_loader.dataset[0][1]
    assert (labels[80, 30], labels[80, 75], labels[101, 61], labels[20, 170]) == (1, 2, 0, -1)


def test_coco_box_is_turned_as_in_cvats_xml(tmp_path):
    for name in ("coco/1", "coco/2", "cvat/1", "cvat/2"):
        save(tmp_path / f"{name}.png", BLANK)
    note = {"category_id": 1, "bbox": [50, 70, 100, 20], "segmentation": []}
    content = {
        "images": [{"id": n, "file_name": f"{n}.png"} for n in (1, 2)],
        "categories": [{"id": 1, "name": "plank"}],
        "annotations": [note | {"image_id": n, "attributes": {"rotation": 90.0}} for n in (1, 2)],
    }
    write(tmp_path / "coco/instances_default.json", [json.dumps(content)])
    box = '<box label="plank" xtl="50" ytl="70" xbr="150" ybr="90" rotation="90"/>'
    images = [f'<image name="{n}.png">{box}</image>' for n in (1, 2)]
    write(tmp_path / "cvat/annotations.xml", ["<annotations>", *images, "</annotations>"])
    assert [summary("detection", tmp_path / tool)["mean_box"] for tool in ("coco", "cvat")] == [[90, 30, 110, 130]] * 2


def test_darknets_data_file_names_the_classes_and_the_lists(tmp_path):
    for number in range(5):
        save(tmp_path / f"obj/{number}.png", BLANK)
        write(tmp_path / f"obj/{number}.txt", [f"{number % 2} 0.5 0.5 0.25 0.5"])
    write(tmp_path / "monday.txt", [f"data/obj/{number}.png" for number in range(3)])
    write(tmp_path / "friday.txt", ["data/obj/3.png", "data/obj/4.png"])
    write(tmp_path / "obj.names", ["fist", "palm"])
    write(tmp_path / "coco.names", ["person", "bicycle", "car"])
    write(
        tmp_path / "obj.data", ["classes = 2", "train = data/monday.txt", "valid=friday.txt", "names = data/obj.names"]
    )
    write(tmp_path / "coco.data", ["train = /home/me/coco/trainvalno5k.txt", "names = data/coco.names"])
    found = summary("detection", tmp_path)
    assert (found["classes"], found["train"], found["val"]) == (["fist", "palm"], 3, 2)
    assert found["class_counts"] == {"fist": {"train": 2, "val": 1}, "palm": {"train": 1, "val": 1}}


def test_key_points_are_not_taken_for_polygons_nor_small_polygons_for_key_points(tmp_path):
    def write_set(row):
        for number in range(12):
            save(tmp_path / f"{number}.png", BLANK)
            write(tmp_path / f"{number}.txt", [row])

    write_set("0 0.5 0.5 0.6 0.5 0.6 0.6 0.5 0.6")
    assert summary("detection", tmp_path)["mean_box"] == [100, 80, 120, 96]
    write_set("0 0.5 0.5 0.2 0.2 0.45 0.45 0.55 0.55")
    with pytest.raises(SafedistError, match="kpt_shape"):
        read("detection", tmp_path)
    write(tmp_path / "data.yaml", ["names: [hand]", "kpt_shape: [2, 2]"])
    assert summary("detection", tmp_path)["mean_box"] == [80, 64, 120, 96]


def test_two_formats_need_a_choice(tmp_path):
    boxes.write_voc(tmp_path)
    write(tmp_path / "labels/a1.txt", ["0 0.5 0.5 0.25 0.5"])
    with pytest.raises(SafedistError, match=r"data\.layout=voc \(Annotations/a1\.xml\) or data\.layout=yolo"):
        read("detection", tmp_path)
    choices = "voc", "yolo", ["coco", "voc", "yolo"]
    assert [summary("detection", tmp_path, layout=layout)["objects"] for layout in choices] == [7, 1, 7]


def test_an_image_without_its_label_file_needs_a_choice(tmp_path):
    (boxes.write_voc(tmp_path) / "Annotations/a4.xml").unlink()
    with pytest.raises(SafedistError, match=r"no XML file: .*a4\.png.*data\.unlabelled=background"):
        read("detection", tmp_path)
    assert summary("detection", tmp_path, unlabelled="background")["train"] == 5
    found = summary("detection", tmp_path, unlabelled="leave_out")
    assert (found["train"], found["left_out"]["images without labels"]["first"]) == (4, ["JPEGImages/a4.png"])


@pytest.mark.parametrize("rival", ["folders", "list"])
def test_conflicting_identities_need_a_choice(tmp_path, rival):
    """The names show 8 identities. The folders, or the list, show 4."""
    shots = [(identity, shot) for identity in range(8) for shot in range(4)]
    homes = [f"day{identity // 2}" if rival == "folders" else "images" for identity, _ in shots]
    names = [f"{home}/{identity:04}_c{shot}s1_0.jpg" for home, (identity, shot) in zip(homes, shots, strict=True)]
    for name, (identity, shot) in zip(names, shots, strict=True):
        save(tmp_path / name, portrait(identity, shot))
    if rival == "list":
        write(tmp_path / "train.txt", [f"{name} {number // 8}" for number, name in enumerate(names[:16])])
        write(tmp_path / "val.txt", [f"{name} {2 + number // 8}" for number, name in enumerate(names[16:])])
    with pytest.raises(SafedistError, match=rf"data\.identity_from=names or data\.identity_from={rival}"):
        read("reid", tmp_path)
    assert [summary("reid", tmp_path, identity_from=source)["identities"] for source in ("names", rival)] == [4, 2]


def test_three_numbers_in_a_name_need_a_choice(tmp_path):
    """There are 6 videos, each with 2 people."""
    for video, track, frame in itertools.product(range(1, 7), range(2), range(4)):
        save(tmp_path / f"{video}_{track:03}_{frame:04}.jpg", portrait(2 * video + track, frame))
    with pytest.raises(SafedistError, match=r"data\.identity_from=names.*data\.name_pattern"):
        read("reid", tmp_path)
    assert summary("reid", tmp_path, identity_from="names", val_share=0.5)["identities"] == 3
    assert summary("reid", tmp_path, name_pattern=r"(?P<identity>\d+_\d+)_", val_share=0.5)["identities"] == 6


def test_masks_that_go_one_beyond_their_table_need_a_choice(tmp_path):
    mask = np.zeros(BLANK.shape[:2], np.uint8)
    mask[:10], mask[10:20], mask[20:30] = 1, 2, 3
    for number in range(5):
        save(tmp_path / f"images/{number}.jpg", BLANK)
        save(tmp_path / f"masks/{number}.png", mask)
    write(tmp_path / "classes.txt", names := ["sky", "road", "car"])
    with pytest.raises(SafedistError, match=r"data\.zero_is_background=true.*data\.ignore_index=3"):
        read("segmentation", tmp_path)
    assert summary("segmentation", tmp_path, zero_is_background=True)["classes"] == ["background", *names]
    assert summary("segmentation", tmp_path, ignore_index=3)["classes"] == names


def test_a_table_that_does_not_fit_the_masks_is_refused(tmp_path):
    layouts.paddleseg_lists(tmp_path)
    for path in tmp_path.glob("labels.txt"):
        path.unlink()
    write(tmp_path / "labelmap.txt", ["0 ground", "1 cat", "7 dog"])
    with pytest.raises(SafedistError, match=r"hold the value 2.*data\.class_file=null"):
        read("segmentation", tmp_path)
    assert summary("segmentation", tmp_path, class_file=None)["classes"] == ["0", "1", "2"]


DRAWN = {
    "detection": layouts.labelme,
    "segmentation": layouts.images_and_masks,
    "depth": layouts.rgb_and_depth,
    "reid": layouts.train_query_gallery,
    "fusion": layouts.flir_aligned,
}


@pytest.mark.parametrize("task", DRAWN)
def test_drawn_samples_inside_the_data_set_are_not_data(tmp_path, task):
    DRAWN[task](tmp_path)
    data, heard = read(task, tmp_path)
    (tmp_path / "drawn").mkdir()
    files = [*data.draw_samples(tmp_path / "drawn"), *data.draw_samples(data.samples[0].parent)]
    shutil.move(tmp_path / "drawn", tmp_path / "moved")
    again, heard_again = read(task, tmp_path)
    before, after = data.data_summary(full=True), again.data_summary(full=True)
    assert after["left_out"].pop("files that safedist wrote")["count"] == len(files)
    assert (after, heard_again) == (before, heard)


def ap50(found, objects, difficult):
    """The detections are in falling order of score."""
    scores, labels = DetectionScores(["a"]), torch.zeros(len(found), dtype=torch.int64)
    marks = torch.tensor(difficult)
    scores.update(
        [{"boxes": torch.tensor(found), "labels": labels, "scores": -torch.arange(len(found))}],
        [{"boxes": torch.tensor(objects), "labels": 0 * marks, "crowds": marks, "difficult": marks}],
    )
    return scores.compute()["ap50"].item()


def test_difficult_objects_follow_vocs_rule():
    plain, hard, inside = [0, 0, 10, 10], [20, 20, 60, 60], [25, 25, 30, 30]
    assert ap50([inside, plain], [plain, hard], [False, True]) == pytest.approx(0.5)
    assert ap50([hard, [21, 21, 60, 60], plain], [plain, hard], [False, True]) == pytest.approx(1)
    # A detection that is nearer to the difficult object does not find the plain one beside it.
    assert ap50([hard], [[22, 20, 62, 60], hard], [False, True]) == 0
    # The second detection of a plain object is false, however near a difficult one lies.
    near = [22, 20, 62, 60]
    assert ap50([near, near, plain], [near, plain, hard], [False, False, True]) == pytest.approx(
        (51 + 50 * 2 / 3) / 101
    )


def test_vocs_difficult_mark_reaches_the_score(tmp_path):
    path = boxes.write_voc(tmp_path) / "Annotations/b2.xml"
    path.write_text(path.read_text().replace("<difficult>0", "<difficult>1", 1))
    assert read("detection", tmp_path)[0].val_loader.dataset[1]["targets"]["difficult"].tolist() == [True, False]


def test_a_range_that_trims_a_sensors_ends_is_only_warned_of(tmp_path):
    layouts.rgb_and_depth(tmp_path)
    farthest = summary("depth", tmp_path)["depth_range"][1]
    assert "lie outside" in read("depth", tmp_path, max_depth=0.9 * farthest)[1][0]
    with pytest.raises(SafedistError, match=r"lie outside.*data\.check_depth_scale=false"):
        read("depth", tmp_path, max_depth=0.5 * farthest)


def test_a_depth_beyond_16_bits_is_refused_with_a_scale_that_holds_it():
    metres = np.array([[1.0, 80.0]], np.float32)
    with pytest.raises(SafedistError, match=r"80\.0 m.* 65\.5 m.*trainer\.depth_scale to 819 "):
        depth_map(metres, 1000)
    assert np.asarray(depth_map(metres, 819)).tolist() == [[819, 65520]]
