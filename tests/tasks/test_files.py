import unicodedata
from pathlib import Path

import pytest

from safedist import SafedistError
from safedist.tasks._files import (
    data_root,
    input_images,
    list_files,
    list_folders,
    listed_path,
    output_stems,
    read_lines,
)


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_litter_is_passed_over_and_extensions_have_any_case(tmp_path):
    touch(tmp_path, "b.JPG", "a.png", "c.jpg.jpg", "set.jpg/d.Jpeg")
    touch(tmp_path, "Thumbs.db", ".DS_Store", "._a.png", "notes.txt", "__MACOSX/a.png", "@eaDir/a.png", ".cache/a.png")
    assert [path.name for path in list_files(tmp_path)] == ["a.png", "b.JPG", "c.jpg.jpg"]
    assert [path.name for path in list_files(tmp_path, recursive=True)] == ["a.png", "b.JPG", "c.jpg.jpg", "d.Jpeg"]
    assert [path.name for path in list_folders(tmp_path)] == ["set.jpg"]


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_order_does_not_depend_on_how_accents_are_stored(tmp_path, form):
    accented = unicodedata.normalize(form, "é.png")
    touch(tmp_path, accented, "f.png")
    assert [path.name for path in list_files(tmp_path)] == ["f.png", accented]


def test_missing_folder_is_named(tmp_path):
    with pytest.raises(SafedistError, match=r"data\.root.*nowhere"):
        data_root(tmp_path / "nowhere")
    with pytest.raises(SafedistError, match=r"cannot read the folder .*nowhere"):
        list_files(tmp_path / "nowhere")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_lines_keep_their_numbers_through_bom_line_ends_and_blanks(tmp_path, newline, encoding):
    (tmp_path / "list.txt").write_bytes(newline.join(["é 1", "", " \t", "\tb\t2  ", ""]).encode(encoding))
    assert read_lines(tmp_path / "list.txt") == [(1, "é 1"), (4, "b\t2")]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_list_in_another_encoding_is_named(tmp_path, encoding):
    (tmp_path / "list.txt").write_text("café.jpg 1", encoding)
    with pytest.raises(SafedistError, match=r"list\.txt is not UTF-8"):
        read_lines(tmp_path / "list.txt")


@pytest.mark.parametrize("on_disk", ["NFC", "NFD"])
@pytest.mark.parametrize(
    "entry",
    [
        "my café/1.png",
        "my cafe\N{COMBINING ACUTE ACCENT}/1.png",
        "./my café/1.png",
        "my café\\1.png",
        '"my café/1.png"',
        "/my café/1.png",
        "/home/maker/set/my café/1.png",
        "D:\\set\\my café\\1.png",
    ],
)
def test_listed_path_is_found_however_it_is_spelt(tmp_path, entry, on_disk):
    name = unicodedata.normalize(on_disk, "my café/1.png")
    touch(tmp_path, name, "1.png")
    assert listed_path(tmp_path, entry) == tmp_path / name


def test_absolute_path_outside_the_root_is_found(tmp_path):
    touch(tmp_path, "set/1.png", "elsewhere/1.png")
    assert listed_path(tmp_path / "set", str(tmp_path / "elsewhere/1.png")) == tmp_path / "elsewhere/1.png"


@pytest.mark.parametrize("entry", ["other/1.png", "", "x" * 5000, "1\0.png"], ids=["folder", "empty", "long", "nul"])
def test_entry_that_names_no_file_gives_none(tmp_path, entry):
    touch(tmp_path, "1.png")
    assert listed_path(tmp_path, entry) is None


def test_inputs_open_folders_and_name_what_is_missing(tmp_path):
    touch(tmp_path, "z.png", "more/deep/a.png", "empty/notes.txt")
    assert input_images([tmp_path / "z.png", tmp_path / "more"]) == [tmp_path / "z.png", tmp_path / "more/deep/a.png"]
    with pytest.raises(SafedistError, match="empty holds no images"):
        input_images([tmp_path / "empty"])
    with pytest.raises(SafedistError, match=r"no file or folder .*gone"):
        input_images([tmp_path / "gone"])


def test_outputs_of_inputs_with_one_stem_do_not_overwrite_each_other():
    assert output_stems(map(Path, ["a/1.jpg", "1-2.jpg", "b/1.png", "2.png"])) == ["1", "1-2", "1-3", "2"]
