"""No picture that has trained is scored: neither at the start of a run, nor after its folder has changed."""

import json
import shutil

import numpy as np
import pytest

from safedist import SafedistError
from tests.readers.growing import add
from tests.tasks import boxes
from tests.tasks.layouts import save, write
from tests.tasks.truths import read


def names(loader):
    dataset = loader.dataset
    samples = next(getattr(dataset, key) for key in ("records", "pairs", "shots") if hasattr(dataset, key))
    assert len(dataset) == len(samples)
    return [sample.image.name for sample in samples]


def begin(task, root):
    """A run's data, and a function that compares other data with what the run keeps of it."""
    for number in range(1, 21):
        add(task, root, number)
    data, _ = read(task, root)
    record = json.loads(json.dumps(data.data_summary(full=False) | data.data_record()))
    return data, record, lambda other, *rest: other.data_changes({"data": {"root": str(root)}}, *rest)


@pytest.mark.parametrize("task", ["detection", "fusion", "depth", "segmentation", "reid"])
def test_a_run_keeps_its_held_out_images_when_the_set_grows(tmp_path, task):
    data, record, compare = begin(task, tmp_path / "set")
    assert compare(read(task, tmp_path / "set")[0], record, False) == []
    add(task, tmp_path / "set", 0)
    shutil.copytree(tmp_path / "set", tmp_path / "copy")
    for folder in ("set", "copy"):
        grown, _ = read(task, tmp_path / folder)
        assert set(names(grown.val_loader)) & set(names(data.train_loader))
        with pytest.raises(SafedistError, match=r"(?s)the images or their order differ.*run\.init_from"):
            compare(grown, record, True)
        assert "of the run's own" in compare(grown, record, False)[-1]
        assert names(grown.val_loader) == names(data.val_loader)
        assert getattr(grown.val_loader.dataset, "num_queries", 0) == getattr(data.val_loader.dataset, "num_queries", 0)


def follow(task, root, record, **settings):
    data, _ = read(task, root, **settings)
    data.data_follows({"data": {"root": str(root)}}, record)
    return data, json.loads(json.dumps(data.data_summary(full=False) | data.data_record()))


@pytest.mark.filterwarnings("ignore:.*trained the weights")
@pytest.mark.parametrize("task", ["detection", "fusion", "depth", "segmentation", "reid"])
def test_a_run_from_anothers_weights_scores_no_image_that_trained_them(tmp_path, task):
    first, record, compare = begin(task, tmp_path)
    assert names(follow(task, tmp_path, record)[0].val_loader) == names(first.val_loader)
    trained = set(names(first.train_loader))
    for numbers in (range(21, 60), range(60, 120)):
        for number in numbers:
            add(task, tmp_path, number)
        drawn = names(read(task, tmp_path)[0].val_loader)
        assert trained & set(drawn)
        assert names(follow(task, tmp_path, record, overlap="train")[0].val_loader) == drawn
        data, record = follow(task, tmp_path, record)
        assert names(data.val_loader) == [name for name in drawn if name not in trained]
        for resuming in (True, False):
            again, _ = read(task, tmp_path)
            assert compare(again, record, resuming) == []
            assert names(again.val_loader) == names(data.val_loader)
        trained |= set(names(data.train_loader))


def test_a_run_from_anothers_weights_is_refused_where_nothing_is_known_to_be_unseen(tmp_path):
    _, record, _ = begin("detection", tmp_path)
    with pytest.raises(SafedistError, match=r"(?s)1 of the 1 validation images have trained.*overlap=train"):
        follow("detection", tmp_path, record, val_share=0.01, split_seed=1)
    del record["images"]
    follow("detection", tmp_path, record)
    with pytest.raises(SafedistError, match=r"(?s)images that trained would be scored.*init_from"):
        follow("detection", tmp_path, record, split_seed=1)


def test_a_run_that_kept_no_list_is_refused_when_its_split_is_drawn_anew(tmp_path):
    _, record, compare = begin("detection", tmp_path)
    del record["images"]
    assert compare(read("detection", tmp_path)[0], record, False) == []
    with pytest.raises(SafedistError, match="images that trained would be scored"):
        compare(read("detection", tmp_path, split_seed=1)[0], record, False)
    add("detection", tmp_path, 0)
    with pytest.raises(SafedistError, match="16 to train and 4 to validate; now 17 and 4"):
        compare(read("detection", tmp_path)[0], record, False)


def test_images_that_trained_are_not_scored_when_a_list_names_them_later(tmp_path):
    data, record, compare = begin("detection", tmp_path)
    write(tmp_path / "val.txt", [*names(data.train_loader)[:2], *names(data.val_loader)[:3]])
    listed, _ = read("detection", tmp_path)
    assert compare(listed, record, False) == [
        "2 of the 5 validation images have trained in this run, and are not scored"
    ]
    assert names(listed.val_loader) == names(data.val_loader)[:3]


def test_another_set_with_the_same_names_is_scored_as_it_is(tmp_path):
    _, record, compare = begin("detection", tmp_path / "set")
    for number in range(1, 31):
        add("detection", tmp_path / "other", number)
        save(tmp_path / f"other/images/{number:03}.jpg", np.zeros((64, 64, 3), np.uint8))
    other, _ = read("detection", tmp_path / "other")
    assert (compare(other, record, False), len(names(other.val_loader))) == ([], 6)


@pytest.mark.parametrize("task", ["detection", "fusion", "depth", "segmentation", "reid"])
def test_pictures_in_both_lists_only_validate(tmp_path, task):
    data, _, _ = begin(task, tmp_path)
    train, val = (sorted(names(loader)) for loader in (data.train_loader, data.val_loader))
    for split, listed in (("train", train + val[:2]), ("val", val)):
        write(
            tmp_path / f"{split}.txt", [f"{name[:3]}/{name} {name[:3]}" if task == "reid" else name for name in listed]
        )
    both, heard = read(task, tmp_path)
    assert (sorted(names(both.train_loader)), sorted(names(both.val_loader)), heard) == (train, val, [])
    assert both.data_summary(full=False)["left_out"]["training images that also validate"]["count"] == 2
    assert len(names(read(task, tmp_path, overlap="train")[0].train_loader)) == len(train) + 2


def test_a_copy_of_a_validation_picture_does_not_train(tmp_path):
    boxes.write_yolo(tmp_path)
    for name in ("images/{}/b1.png", "labels/{}/b1.txt"):
        shutil.copy(tmp_path / name.format("val"), tmp_path / name.format("train"))
    assert names(read("detection", tmp_path)[0].train_loader) == [f"a{number}.png" for number in range(1, 6)]


def test_one_list_for_both_splits_must_be_asked_for(tmp_path):
    lists = boxes.write_voc(tmp_path) / "ImageSets/Main"
    assert "also train" in read("detection", tmp_path, val_split="train", train_split="train")[1][0]
    shutil.copy(lists / "train.txt", lists / "val.txt")
    with pytest.raises(SafedistError, match=r"every training image .* also validates.*data\.overlap=train"):
        read("detection", tmp_path)


def test_masks_are_not_scored_under_other_class_numbers(tmp_path):
    begin("segmentation", tmp_path)
    write(tmp_path / "classes.txt", ["ground", "cat", "dog"])
    data, _ = read("segmentation", tmp_path)

    def compare(*known):
        return data.data_changes({"data": {"root": "elsewhere"}, "trainer": {"class_names": list(known)}}, None, False)

    assert compare("ground", "cat", "dog") == compare("ground", "cat", "dog", "fox") == []
    for known in (("ground", "dog", "cat"), ("ground", "cat"), ("ground", "cat", "fox", "dog")):
        with pytest.raises(SafedistError, match=r"numbers its classes in another way.*data\.class_file"):
            compare(*known)
