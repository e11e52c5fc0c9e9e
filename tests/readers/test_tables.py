"""A table has one separator, markers of missing values are no names, and odd files get short messages."""

import csv
import json

import numpy as np
import pytest

from safedist import SafedistError
from safedist.tasks._folders import lists
from tests.tasks.layouts import portrait, save, write
from tests.tasks.truths import read

HEADER = ["filename", "class", "xmin", "ymin", "xmax", "ymax", "split", "note"]


def write_photos(root, count=10):
    for number in range(count):
        save(root / f"images/p{number}.jpg", portrait(number, 0))


def write_table(path, rows, separator=","):
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(rows)


def box_rows(note="", name="ant"):
    return [[f"p{n}.jpg", name, 1, 1, 9, 9, "train" if n < 7 else "val", note * (n in (1, 8))] for n in range(10)]


def summary(task, root, **settings):
    return read(task, root, **settings)[0].data_summary(full=False)


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("note", ["blurry; retake", "a, b", "a\tb", 'a 5" ant', "two\nlines, p3.jpg"])
def test_a_cell_may_hold_any_separator(tmp_path, separator, note):
    write_photos(tmp_path)
    write_table(tmp_path / "boxes.csv", [HEADER, *box_rows(note, name="ant; red")], separator)
    found = summary("detection", tmp_path)
    assert (found["train"], found["val"], found["objects"], found["classes"]) == (7, 3, 10, ["ant; red"])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('p0.jpg,"ant,1,1,9,9,train,', "line 4 cannot be read as a row"),
        ("p0.jpg,ant,1,1,9,9", "line 4: the column of splits"),
        ("p0.jpg,#N/A,1,1,9,9,train,", "line 4 has no class"),
        (f"p0.jpg,{'a' * 2**23},1,1,9,9,train,", "line 4 cannot be read as a row"),
        (f"p0.jpg,{'a' * 9000},1,1,9,9,train,", "line 4: the class a+... has over 500 characters"),
        (f"{'a' * 9000}.jpg,ant,1,1,9,9,train,", "line 4: there is no image"),
        (f"p0.jpg,ant,1,1,9,{'9' * 9000},train,", "line 4: expected numbers"),
    ],
    ids=["open-quote", "short", "no-class", "huge-cell", "long-class", "long-image", "long-number"],
)
def test_a_bad_row_is_named_briefly(tmp_path, row, message):
    write_photos(tmp_path)
    lines = [",".join(map(str, own)) for own in [HEADER, *box_rows()]]
    write(tmp_path / "boxes.csv", [*lines[:3], row, *lines[3:]])
    with pytest.raises(SafedistError, match=message) as caught:
        read("detection", tmp_path)
    assert len(str(caught.value)) < 600


def test_a_row_of_missing_values_lists_an_empty_image(tmp_path):
    write_photos(tmp_path)
    write_table(tmp_path / "boxes.csv", [HEADER, *box_rows()[1:], ["p0.jpg", *["NA"] * 5, "train", ""]])
    found = summary("detection", tmp_path)
    assert (found["train"], found["objects"], found["classes"]) == (7, 9, ["ant"])


@pytest.mark.parametrize("number", ["1" + "0" * 400, "1e308"])
def test_a_huge_number_in_json_is_named_briefly(tmp_path, number):
    write_photos(tmp_path, 2)
    content = {
        "images": [{"id": n, "file_name": f"p{n}.jpg"} for n in range(2)],
        "categories": [{"id": 1, "name": "a"}],
        "annotations": [{"id": 1, "image_id": 0, "category_id": 1, "bbox": [1, 1, 9, "HEIGHT"]}],
    }
    write(tmp_path / "a.json", [json.dumps(content).replace('"HEIGHT"', number)])
    with pytest.raises(SafedistError, match="annotation 1: expected numbers") as caught:
        read("detection", tmp_path)
    assert len(str(caught.value)) < 600


def test_a_ragged_table_is_gone_through_a_few_times_only(tmp_path, monkeypatch):
    write_photos(tmp_path)
    write_table(tmp_path / "boxes.csv", [HEADER, *box_rows()])
    write(tmp_path / "notes.csv", ["train,val", *["a,b"] * 300, "," * 3000 + "x"])
    looks, look = [], lists._names_a_split
    monkeypatch.setattr(lists, "_names_a_split", lambda cell: looks.append(cell) or look(cell))
    assert summary("detection", tmp_path)["objects"] == 10
    assert len(looks) < 2 * (2 * 301 + 3001)


def identity_rows(root):
    rows = []
    for identity, shot in np.ndindex(6, 4):
        save(root / f"images/{'abcdef'[identity]}{'wxyz'[shot]}.jpg", portrait(identity, shot))
        rows.append([f"{'abcdef'[identity]}{'wxyz'[shot]}.jpg", f"Doe; {'ABCDEF'[identity]}", shot])
    return rows


@pytest.mark.parametrize("header", [[["path", "pid", "camid"]], []])
@pytest.mark.parametrize("marker", ["#N/A", "NA", "nan", "NULL", ""])
def test_a_missing_identity_is_not_one_more_person(tmp_path, header, marker):
    rows = identity_rows(tmp_path)
    write_table(tmp_path / "labels.csv", header + rows)
    assert summary("reid", tmp_path)["identities"] == 3
    rows[5][1] = marker
    write_table(tmp_path / "labels.csv", header + rows)
    with pytest.raises(SafedistError, match=f"line {6 + len(header)} has no identity"):
        read("reid", tmp_path)


def test_an_image_cannot_show_two_identities(tmp_path):
    rows = identity_rows(tmp_path)
    write_table(tmp_path / "labels.csv", [["path", "pid", "camid"], *rows, ["aw.jpg", "Doe; B", 0]])
    with pytest.raises(SafedistError, match=r"line 26 gives aw\.jpg the identity Doe; B, and an earlier line Doe; A"):
        read("reid", tmp_path)


def test_one_missing_camera_does_not_drop_the_others(tmp_path):
    rows = identity_rows(tmp_path)
    rows[5][2] = "#N/A"
    write_table(tmp_path / "labels.csv", [["path", "pid", "camid"], *rows])
    with pytest.raises(SafedistError, match="line 7 has no camera"):
        read("reid", tmp_path)


@pytest.mark.parametrize("lines", [["id,name"], ["id,name", "0,", "1,"], ["id", "0", "1"]])
def test_column_names_are_not_taken_for_classes(tmp_path, lines):
    write_photos(tmp_path, 2)
    for number in range(2):
        write(tmp_path / f"labels/p{number}.txt", [f"{number} 0.5 0.5 0.2 0.2"])
    write(tmp_path / "classes.csv", lines)
    assert summary("detection", tmp_path)["classes"] == ["0", "1"]


def test_a_table_without_rows_is_named(tmp_path):
    write_photos(tmp_path)
    write_table(tmp_path / "boxes.csv", [HEADER])
    with pytest.raises(SafedistError, match=r"boxes\.csv has no rows"):
        read("detection", tmp_path)
