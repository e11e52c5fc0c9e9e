import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image

from safedist import SafedistError
from safedist.tasks.reid import ReidData, draw_demo_set
from safedist.tasks.reid.sampler import IdentityBatches

TRAIN = [(30, 1), (30, 2), (4, 1), (4, 3), (100, 2), (100, 12)]
QUERY = [(5, 1), (6, 2)]
GALLERY = [(0, 1), (5, 1), (5, 11), (6, 3)]


def save(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (4, 8), "red").save(path, "JPEG")


def write_named(root, folders, name):
    for folder, shots in zip(folders, (TRAIN, QUERY, GALLERY), strict=True):
        for identity, camera in shots:
            save(root / folder / name.format(identity, camera))


def write_market(root):
    write_named(root, ("bounding_box_train", "query", "bounding_box_test"), "{:04}_c{}s1_000451_03.jpg")


def write_veri(root):
    write_named(root, ("image_train", "image_query", "image_test"), "{:04}_c{:03}_00030600_0.jpg")


def write_msmt(root, train="train", test="test"):
    lists = {"train": (train, TRAIN[:4]), "val": (train, TRAIN[4:]), "query": (test, QUERY), "gallery": (test, GALLERY)}
    for name, (folder, shots) in lists.items():
        entries = [(f"{i:04}/{i:04}_000_{camera:02}_0303morning_0015_0.jpg", i) for i, camera in shots]
        for entry, _ in entries:
            save(root / folder / entry)
        (root / f"list_{name}.txt").write_text("".join(f"{entry} {identity}\n" for entry, identity in entries))


def write_blurred_msmt(root):
    write_msmt(root, "mask_train_v2", "mask_test_v2")


def write_folders(root, counts):
    for identity, count in enumerate(counts):
        for image in range(count):
            save(root / f"José {identity}" / f"{image}.png")


def load(root, **options):
    return ReidData(root, **{"size": (8, 4), "batch_size": 4, "images_per_identity": 2, **options})


def assert_is_the_written_set(data):
    train = [(sample["identity"], sample["camera"]) for sample in data.train_loader.dataset]
    assert data.num_identities == 3
    assert sorted(train) == [(0, 1), (0, 3), (1, 1), (1, 2), (2, 2), (2, 12)]
    val = [(sample["is_query"], sample["identity"], sample["camera"]) for sample in data.val_loader.dataset]
    assert sorted(val) == [(False, *shot) for shot in GALLERY] + [(True, *shot) for shot in QUERY]


@pytest.mark.parametrize("write", [write_market, write_veri, write_msmt, write_blurred_msmt])
def test_layout_is_recognised_and_identities_are_numbered_in_sorted_order(tmp_path, write):
    write(tmp_path)
    data = load(tmp_path)
    assert_is_the_written_set(data)
    assert next(iter(data.train_loader))["image"].shape == (4, 3, 8, 4)


def test_market_junk_litter_and_double_extensions_change_nothing(tmp_path):
    write_market(tmp_path)
    for folder in list(tmp_path.iterdir()):
        first, second, *_ = sorted(folder.iterdir())
        first.rename(f"{first}.jpg")
        second.rename(second.with_name(second.name.upper()))
        save(folder / "-1_c1s1_000401_03.jpg")
        for litter in ("Thumbs.db", ".DS_Store", f"._{first.name}"):
            (folder / litter).write_bytes(b"\0")
    save(tmp_path / "gt_bbox/0001_c1s1_001051_00.jpg")
    assert_is_the_written_set(load(tmp_path))


@pytest.mark.parametrize(
    ("old", "new"), [("\n", "\r\n\r\n"), (" ", "\t"), (" ", ", "), ("/", "\\"), ("\n", ".0\n"), ("_0.jpg", " é.jpg")]
)
def test_untidy_msmt_lists_change_nothing(tmp_path, old, new):
    write_msmt(tmp_path)
    for image in list(tmp_path.rglob("*.jpg")):
        image.rename(image.with_name(image.name.replace(old, new)))
    for listing in tmp_path.glob("*.txt"):
        listing.write_bytes(listing.read_text().replace(old, new).encode("utf-8-sig"))
    assert_is_the_written_set(load(tmp_path))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0005/0005_000_01_0303morning_0015_0.jpg", "is not an image and the number"),
        ("0005/gone.jpg 5", "there is no image 0005/gone.jpg"),
        ("0005/plain.jpg 5", "has no camera"),
    ],
)
def test_bad_line_of_a_list_is_named(tmp_path, line, cause):
    write_msmt(tmp_path)
    save(tmp_path / "test/0005/plain.jpg")
    (tmp_path / "list_query.txt").write_text(f"\n{line}\n")
    with pytest.raises(SafedistError, match=rf"list_query\.txt, line 2: .*{cause}"):
        load(tmp_path)


def folders_of(data):
    val = data.val_loader.dataset
    parts = data.train_loader.dataset.shots, val.shots[: val.num_queries], val.shots[val.num_queries :]
    return [Counter(shot.path.parent.name for shot in shots) for shots in parts]


def test_identity_folders_are_split_by_identity_and_seed(tmp_path):
    write_folders(tmp_path, [8] * 12)
    (tmp_path / "README.md").touch()
    save(tmp_path / ".thumbnails/0.png")
    data = load(tmp_path, val_share=0.25)
    train, query, gallery = folders_of(data)
    assert (list(train.values()), list(query.values()), list(gallery.values())) == ([8] * 9, [2] * 3, [6] * 3)
    assert query.keys() == gallery.keys() and not query.keys() & train.keys()
    # No match is left out for sharing the query's camera.
    assert len({(sample["identity"], sample["camera"]) for sample in data.val_loader.dataset}) == 24
    assert folders_of(load(tmp_path, val_share=0.25)) == [train, query, gallery]
    assert folders_of(load(tmp_path, val_share=0.25, split_seed=1))[0] != train


def test_identity_with_one_image_is_never_a_query(tmp_path):
    write_folders(tmp_path, [1, 2] * 6)
    _, query, gallery = folders_of(load(tmp_path, val_share=1))
    assert set(query) == {name for name in gallery if int(name.split()[1]) % 2} != set(gallery)


def remove(folder, pattern):
    for path in list(folder.glob(pattern)):
        path.unlink()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: shutil.rmtree(root / "query"), "but no query"),
        (lambda root: remove(root, "query/*"), "query holds no images"),
        (lambda root: save(root / "query/holiday.jpg"), r"holiday\.jpg does not start with an identity"),
        (lambda root: remove(root, "bounding_box_train/00*"), "show one identity"),
        (lambda root: remove(root, "bounding_box_test/000[56]*"), "no query .* has a gallery image"),
    ],
)
def test_set_that_cannot_be_used_is_named_before_training(tmp_path, damage, message):
    write_market(tmp_path)
    damage(tmp_path)
    with pytest.raises(SafedistError, match=message):
        load(tmp_path)


def test_folders_above_or_below_a_set_are_not_taken_for_identities(tmp_path):
    for name in "abcd":
        write_market(tmp_path / name)
    with pytest.raises(SafedistError, match=r"holds several sets.*data\.train_split=a/bounding_box_train"):
        load(tmp_path)
    with pytest.raises(SafedistError, match="has no split and shows 2 identities"):
        load(tmp_path / "a/query")


@pytest.mark.parametrize(("batch_size", "images"), [(10, 4), (4, 4), (8, 1), (8, 0)])
def test_batch_without_triplets_is_refused(tmp_path, batch_size, images):
    with pytest.raises(SafedistError, match=f"batch_size is {batch_size} and data.images_per_identity is {images}"):
        load(tmp_path, batch_size=batch_size, images_per_identity=images)


def test_batches_hold_equal_numbers_of_distinct_identities_however_uneven_the_set():
    identities = [identity for identity, count in enumerate([1, 3, 4, 9, 20, 59]) for _ in range(count)]
    sampler = IdentityBatches(identities, identities_per_batch=3, images_per_identity=4)
    batches = list(sampler)
    assert len(batches) == len(sampler) == 8
    for batch in batches:
        assert list(Counter(identities[index] for index in batch).values()) == [4, 4, 4]
        for group in (batch[:4], batch[4:8], batch[8:]):
            assert len(set(group)) == min(4, identities.count(identities[group[0]]))
    drawn = [index for batch in batches for index in batch]
    assert set(Counter(identities[index] for index in drawn).values()) == {16}
    assert len({index for index in drawn if identities[index] == 5}) == 16


def test_set_smaller_than_a_batch_still_fills_one():
    (batch,) = IdentityBatches([0, 0, 1], identities_per_batch=4, images_per_identity=2)
    assert sorted(batch) == [0, 0, 1, 1, 2, 2, 2, 2]


def test_order_follows_the_seed_at_the_start_of_the_epoch():
    def order(seed, disturb=lambda: None):
        torch.manual_seed(seed)
        return [(batch, disturb())[0] for batch in IdentityBatches(list(range(10)) * 6, 2, 2)]

    assert order(0) == order(0, lambda: torch.rand(1)) != order(1)


def test_demo_set_drawn_by_several_at_once_is_whole_and_leaves_nothing_else(tmp_path):
    def draw_and_count(_):
        return len(list(draw_demo_set(tmp_path / "new/set").glob("*/*.jpg")))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(draw_and_count, range(3))) == [48 * 16 + 24 * 12] * 3
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["set"]


def test_demo_leaves_what_is_already_there(tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    assert [path.name for path in draw_demo_set(tmp_path).iterdir()] == ["mine.txt"]
    with pytest.raises(SafedistError, match=r"mine\.txt.*data\.root\.folder"):
        draw_demo_set(tmp_path / "mine.txt")


@pytest.mark.parametrize(
    ("name", "sizes"), [("reid-eth80", (40, 640, 160, 480)), ("reid-omniglot", (30, 600, 150, 450))]
)
def test_real_set_has_its_published_counts(real_data, name, sizes):
    data = load(real_data(name))
    queries = sum(int(batch["is_query"].sum()) for batch in data.val_loader)
    gallery = len(data.val_loader.dataset) - queries
    assert (data.num_identities, len(data.train_loader.dataset), queries, gallery) == sizes
