import json
import random
import re
import shutil
from functools import partial

import pytest
import torch
from PIL import ExifTags, Image

from safedist import SafedistError
from safedist.errors import SafedistWarning
from safedist.tasks.detection import DetectionData
from tests.tasks.boxes import CATEGORY_IDS, NAMES, SCENES, coco_content, draw, write, write_coco, write_voc, write_yolo

pytestmark = pytest.mark.filterwarnings("error::safedist.errors.SafedistWarning")

EXPECTED = {split: {stem: objects for stem, (_, objects) in scenes.items()} for split, scenes in SCENES.items()}
VOC_FILE, YOLO_FILE, COCO_FILE = "Annotations/a1.xml", "labels/train/a1.txt", "annotations/instances_train2017.json"
WRITERS = {VOC_FILE: write_voc, YOLO_FILE: write_yolo, COCO_FILE: write_coco}


def read(root, **options):
    data = DetectionData(root, **options)
    return {
        split: {
            record.image.stem: [(label, *box) for label, box in zip(record.labels, record.boxes.tolist(), strict=True)]
            for record in loader.dataset.records
        }
        for split, loader in (("train", data.train_loader), ("val", data.val_loader))
    }


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    write(path, text.replace(old, new, 1))


@pytest.mark.parametrize(
    "write_set",
    [
        write_voc,
        write_yolo,
        partial(write_yolo, images="{}/images", labels="{}/labels"),
        partial(write_yolo, images="{}", labels="{}"),
        write_coco,
        partial(write_coco, images="{}", annotations="{}/_annotations.coco.json"),
        partial(write_coco, images="images", annotations="{}.json"),
    ],
)
def test_every_layout_gives_the_drawn_boxes(tmp_path, write_set):
    root = write_set(tmp_path / "test données 1")
    assert read(root) == EXPECTED
    assert DetectionData(root).class_names == NAMES


@pytest.mark.parametrize("write_set", WRITERS.values())
def test_untidy_files_give_the_same_boxes(tmp_path, write_set):
    write_set(tmp_path)
    for path in [path for path in tmp_path.rglob("*") if path.is_file()]:
        if path.suffix == ".png":
            path.rename(path.with_suffix(".JPG"))
        else:
            text = path.read_text().replace("\n", " \r\n\r\n")
            text = re.sub(r"(?<=\d) (?=\d)", "\t", text)
            text = re.sub(r">(\d+)</([xy]m)", r"> \1.0 </\2", text)
            write(path, "\ufeff" + text.replace('"file_name": "', '"file_name": "C:\\\\my photos\\\\'))
        for litter in (f"._{path.name}", ".DS_Store", "Thumbs.db"):
            (path.parent / litter).write_bytes(b"\0\5\26\7")
    write(tmp_path / "README.txt", "2024 export\n")
    write(tmp_path / "workspace.xml", "<project/>")
    assert read(tmp_path) == EXPECTED


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        (VOC_FILE, "<annotation>", '<annotation xmlns="urn:tool">'),
        (VOC_FILE, "<width>128</width><height>64</height>", "<width>0</width><height>0</height>"),
        (VOC_FILE, "blue thing", " blue\xa0 thing"),
        (COCO_FILE, "blue thing", "blue\xa0thing "),
        (VOC_FILE, "a1.png", "its old name.jpg"),
        (VOC_FILE, "<xmin>8<", "<xmin>8,0<"),
        (VOC_FILE, "<difficult>0", "<part><name>hand</name></part><difficult>0"),
        (YOLO_FILE, "0 0.1875 0.4375 0.25 0.625", "0.0 1.875e-1 0,4375 .25 0.625"),
        (YOLO_FILE, "0 0.1875 0.4375 0.25 0.625", "0,0.1875,0.4375,0.25,0.625"),
        (YOLO_FILE, "0 0.1875 0.4375 0.25 0.625", "0 0.0625 0.125 0.3125 0.125 0.25 0.75"),
        (COCO_FILE, '"image_id": 10', '"image_id": "10"'),
        (COCO_FILE, '"category_id": 3', '"category_id": 3.0'),
        (COCO_FILE, '"iscrowd": 0,', ""),
        (COCO_FILE, '"width": 128', '"width": null'),
    ],
)
def test_other_spellings_give_the_same_boxes(tmp_path, file, old, new):
    edit(WRITERS[file](tmp_path) / file, old, new)
    assert read(tmp_path) == EXPECTED


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (VOC_FILE, "</annotation>", "", "a1.xml as XML"),
        (VOC_FILE, "<xmin>64<", "<xmin>left<", "a1.xml, object 2: expected numbers"),
        (VOC_FILE, "<ymax>48</ymax>", "", "a1.xml, object 1: expected numbers"),
        (VOC_FILE, "<name>red</name>", "", "a1.xml, object 2 has no <name>"),
        (VOC_FILE, "<width>128", "<width>256", "a1.xml gives the size 256x64, but .*a1.png is 128x64"),
        (YOLO_FILE, "0.25", "nan", "a1.txt, line 1: expected numbers"),
        (YOLO_FILE, "0.25", "32", "a1.txt, line 1: 32 is not a share"),
        (YOLO_FILE, "0.25", "0.25 0.9", "a1.txt, line 1 has 6 numbers"),
        (YOLO_FILE, "\n1 ", "\n2 ", "a1.txt, line 2: the class 2 is not a whole number from 0 to 1"),
        (COCO_FILE, '"images"', '"images', "train2017.json as JSON"),
        (COCO_FILE, '"categories"', '"classes"', "train2017.json has no list 'categories'"),
        (COCO_FILE, '"bbox"', '"box"', r"train2017.json: annotations\[0\] has no 'bbox'"),
        (COCO_FILE, '"bbox": [', '"bbox": [1,', "train2017.json, annotation 1: bbox is"),
        (COCO_FILE, '"category_id": 3', '"category_id": 4', "annotation 1: .* category_id 4"),
        (COCO_FILE, '"image_id": 10', '"image_id": 99', "annotation 1: .* image_id 99"),
        (COCO_FILE, '"id": 11', '"id": 10', "train2017.json: 2 images have the id 10"),
    ],
)
def test_bad_label_is_named(tmp_path, file, old, new, message):
    edit(WRITERS[file](tmp_path) / file, old, new)
    with pytest.raises(SafedistError, match=message):
        DetectionData(tmp_path)


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        (VOC_FILE, "<xmax>40", "<xmax>8"),
        (VOC_FILE, "<xmax>40", "<xmax>2"),
        (YOLO_FILE, "0.25", "0"),
        (COCO_FILE, '"bbox": [\n    8', '"bbox": [\n    128'),
    ],
)
def test_box_without_area_is_dropped_with_its_file(tmp_path, file, old, new):
    edit(WRITERS[file](tmp_path) / file, old, new)
    with pytest.warns(SafedistWarning, match=f"no area.*{file}"):
        assert read(tmp_path)["train"]["a1"] == EXPECTED["train"]["a1"][1:]


@pytest.mark.parametrize("file", WRITERS)
def test_missing_image_is_named_with_what_refers_to_it(tmp_path, file):
    next(WRITERS[file](tmp_path).rglob("a1.png")).unlink()
    with pytest.raises(SafedistError, match=f"{file}.*there is no image a1"):
        DetectionData(tmp_path)


@pytest.mark.parametrize("write_set", [write_yolo, write_coco])
def test_splits_may_use_the_same_file_names(tmp_path, write_set):
    write_set(tmp_path)
    for path in list(tmp_path.rglob("b2.*")):
        path.rename(path.with_stem("a2"))
    for path in tmp_path.rglob("*val*.json"):
        edit(path, "b2.png", "a2.png")
    found = read(tmp_path)
    assert (found["train"]["a2"], found["val"]["a2"]) == ([], EXPECTED["val"]["b2"])

    next(tmp_path.rglob("val*/a2.png")).unlink()
    with pytest.raises(SafedistError, match="there is no image a2"):
        DetectionData(tmp_path)


def test_folder_without_lists_is_split_by_the_seed(tmp_path):
    shutil.rmtree(write_voc(tmp_path) / "ImageSets")
    (tmp_path / "Annotations/a2.xml").unlink()
    first, again, other = (
        read(tmp_path, val_share=0.25, split_seed=seed, unlabelled="background") for seed in (0, 0, 1)
    )
    unshuffled = read(tmp_path, val_share=3 / 8, split_seed=None, unlabelled="background")
    assert first == again != other
    assert (len(first["train"]), len(first["val"])) == (6, 2)
    assert first["train"] | first["val"] == EXPECTED["train"] | EXPECTED["val"]
    assert unshuffled == EXPECTED


def test_single_coco_file_is_split(tmp_path):
    shutil.rmtree(write_coco(tmp_path, images="images") / "annotations")
    write(tmp_path / "result.json", json.dumps(coco_content(SCENES["train"] | SCENES["val"])))
    assert read(tmp_path, val_share=3 / 8, split_seed=None) == EXPECTED


def test_results_kept_inside_the_data_set_are_passed_over(tmp_path):
    shutil.rmtree(write_coco(tmp_path, images="images") / "annotations")
    write(tmp_path / "result.json", json.dumps(coco_content(SCENES["train"] | SCENES["val"])))
    write(tmp_path / "found/detections.json", "[]")
    for name in ("recipe.yaml", "metrics.jsonl", "metrics.json"):
        write(tmp_path / "runs/val" / name, "{}")
    assert read(tmp_path, val_share=3 / 8, split_seed=None) == EXPECTED


def test_empty_list_is_named(tmp_path):
    write(write_voc(tmp_path) / "ImageSets/Main/val.txt", "\n")
    with pytest.raises(SafedistError, match=r"val\.txt lists no images"):
        DetectionData(tmp_path)


def test_several_coco_files_need_a_choice(tmp_path):
    write_coco(tmp_path)
    write(tmp_path / "annotations/captions_train2017.json", "{}")
    write(tmp_path / "annotations/instances_train2014.json", "{}")
    with pytest.raises(SafedistError, match=r"data\.train_split=instances_train2014"):
        DetectionData(tmp_path)
    assert read(tmp_path, train_split="train2017") == EXPECTED
    assert DetectionData(tmp_path, train_split="train2017").category_ids == CATEGORY_IDS


def test_coco_classes_are_matched_by_name(tmp_path):
    path = write_coco(tmp_path) / "annotations/instances_val2017.json"
    write(path, path.read_text().replace('id": 3,\n   "bbox', 'id": 9,\n   "bbox').replace('3,\n   "name', '9, "name'))
    assert read(tmp_path) == EXPECTED

    edit(path, '"red"', '"Red"')
    with pytest.warns(SafedistWarning, match="lacks: Red"):
        DetectionData(tmp_path)


def test_voc_class_typed_in_another_case_is_named(tmp_path):
    edit(write_voc(tmp_path) / VOC_FILE, "<name>red", "<name>Red")
    with pytest.warns(SafedistWarning, match="differ only in case.*: Red; red"):
        DetectionData(tmp_path)


def test_voc_lists_and_masks(tmp_path):
    lists = write_voc(tmp_path) / "ImageSets/Main"
    draw(tmp_path / "SegmentationClass/a1.png", (128, 64), [])
    write(tmp_path / "ImageSets/Layout/train.txt", "a1 1\n")
    write(lists / "trainval.txt", (lists / "train.txt").read_text() + "b1\n")
    assert read(tmp_path) == EXPECTED
    with pytest.warns(SafedistWarning, match="also train.*b1.png"):
        assert "b1" in read(tmp_path, train_split="trainval", overlap="train")["train"]
    assert read(tmp_path, train_split="trainval") == EXPECTED
    with pytest.raises(SafedistError, match=r"data.val_split: there is no list night\.txt"):
        DetectionData(tmp_path, val_split="night")


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("classes.txt", "0 blue thing\n1  no\n"),
        ("obj.names", "blue thing\nno"),
        ("data.yaml", "names: [blue thing, no]"),
        ("data.yaml", "train: ../train/images\nval: ../valid/images\nnames:\n  1: no\n  0: blue thing"),
    ],
)
def test_yolo_class_names(tmp_path, file, text):
    (write_yolo(tmp_path) / "classes.txt").unlink()
    assert DetectionData(tmp_path).class_names == ["0", "1"]
    write(tmp_path / file, text)
    assert DetectionData(tmp_path).class_names == ["blue thing", "no"]


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("classes.txt", "red\nred\n", "'red' twice"),
        ("data.yaml", "names: [red, [blue]]", "data.yaml: a class is not a plain name"),
        ("data.yaml", "names: {red: 0, blue: 1}", "has the number 'red'"),
        ("data.yaml", "names: {0: red, 123456789: blue}", "has the number '123456789'"),
    ],
)
def test_bad_yolo_class_list_is_named(tmp_path, file, text, message):
    write(write_yolo(tmp_path) / file, text)
    with pytest.raises(SafedistError, match=message):
        DetectionData(tmp_path)


def test_yolo_settings_name_the_splits(tmp_path):
    write_yolo(tmp_path)
    for kind in ("images", "labels"):
        (tmp_path / kind / "train").rename(tmp_path / kind / "monday")
        (tmp_path / kind / "val").rename(tmp_path / kind / "friday")
    write(tmp_path / "data.yaml", "train: images/monday\nval: images/friday\nnames: [a, b]")
    assert read(tmp_path) == EXPECTED


def test_yolo_lists_of_paths(tmp_path):
    write_yolo(tmp_path, images="obj", labels="obj")
    for split, name in (("train", "train"), ("val", "valid")):
        write(tmp_path / f"{name}.txt", "".join(f"data\\obj\\{stem}.png\n" for stem in SCENES[split]))
    assert read(tmp_path) == EXPECTED


def test_folder_of_unlabelled_pictures_is_not_background(tmp_path):
    write_yolo(tmp_path, images="images", labels="labels")
    draw(tmp_path / "drawn boxes/a1.png", (128, 64), [])
    with pytest.warns(SafedistWarning, match="left out.*drawn boxes"):
        assert read(tmp_path, val_share=3 / 8, split_seed=None) == EXPECTED


def test_validation_images_may_lie_in_a_folder_named_train(tmp_path):
    assert read(write_coco(tmp_path, images="train")) == EXPECTED


def test_folder_without_labels_is_named(tmp_path):
    draw(tmp_path / "1.png", (64, 64), [])
    with pytest.raises(SafedistError, match="no VOC XML files, no YOLO text files, no COCO JSON"):
        DetectionData(tmp_path)


def test_exif_turned_image_is_labelled_upright(tmp_path):
    path = write_voc(tmp_path) / "JPEGImages/b1.png"
    expected = DetectionData(tmp_path).val_loader.dataset[0]["images"]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(path).transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)
    assert torch.equal(DetectionData(tmp_path).val_loader.dataset[0]["images"], expected)

    edit(tmp_path / "Annotations/b1.xml", "128</width><height>64", "64</width><height>128")
    with pytest.raises(SafedistError, match="EXIF rotation"):
        DetectionData(tmp_path)


def test_augmented_boxes_stay_on_their_objects(tmp_path):
    dataset = DetectionData(write_voc(tmp_path), size=(96, 160), zoom=(0.5, 1.6)).train_loader.dataset
    random.seed(0)
    red_on_the_left = set()
    for _ in range(30):
        sample = dataset[0]
        centres = {}
        for label, box in zip(sample["targets"]["labels"].tolist(), sample["targets"]["boxes"], strict=True):
            rows, columns = (sample["images"][(2, 0)[label]] > 150).nonzero().T
            drawn = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
            torch.testing.assert_close(box, drawn.float(), atol=1, rtol=0)
            centres[label] = float(box[::2].mean())
        assert sample["images"].shape == (3, 96, 160)
        if len(centres) == 2:
            red_on_the_left.add(centres[1] < centres[0])
    assert red_on_the_left == {True, False}


def test_difficult_objects_are_scored_as_crowds_and_not_learnt(tmp_path):
    write_voc(tmp_path)
    for stem in ("a1", "b2"):
        edit(tmp_path / f"Annotations/{stem}.xml", "<difficult>0", "<difficult>1")
    data = DetectionData(tmp_path)
    assert data.train_loader.dataset[0]["targets"]["labels"].tolist() == [1]
    assert data.val_loader.dataset[1]["targets"]["crowds"].tolist() == [True, False]


def test_bccd_has_its_published_counts(real_data):
    with pytest.warns(SafedistWarning, match="BloodImage_00338.xml.*BloodImage_00343.xml"):
        data = DetectionData(real_data("detection-bccd"), train_split="trainval", val_split="test")
    records = data.train_loader.dataset.records + data.val_loader.dataset.records
    assert (len(records), sum(len(record.labels) for record in records)) == (364, 4888 - 2)
    assert data.class_names == ["Platelets", "RBC", "WBC"]
