"""Tiny data sets in the layouts that labelling tools and public data sets really have.

Each writer fills a folder, and returns its truth. Every image is synthetic. The truth has the keys that apply:

    train, val       images in the set's own splits. A test split validates only where there is no validation split,
                     and is otherwise unused. For re-identification, `val` is the queries and the gallery together.
    total            images in all, where the set has no split of its own
    classes          names in order; alphabetical where the set has no list of them
    num_classes      their number, where the set does not name them
    objects          boxes in the images counted above, without ignored regions
    mean_box         their mean left, top, right and bottom, to within a pixel
    pixel_shares     each class's share of the labelled pixels in those images, to within 15% of itself
    identities       identities that train
    queries          validation images that are queries
    depth_range      the nearest and farthest depth in metres. Every map is farthest at the top; zero is no reading.
    infrared_spread  the least difference, out of 255, between an infrared image's darkest and brightest pixel as read
    settings         recipe overrides that must be given, since the files cannot tell
    refuse           the folder cannot be used, and the message must contain this word
"""

import json
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

WIDTH, HEIGHT = 64, 48
COLOURS = [(0, 0, 0), (128, 0, 0), (0, 128, 0), (128, 128, 0), (0, 0, 128), (128, 0, 128)]

Truth = dict[str, Any]
Writer = Callable[[Path], Truth]
LAYOUTS: list[tuple[str, Writer]] = []


class Box(NamedTuple):
    label: int
    left: int
    top: int
    right: int
    bottom: int

    @property
    def xywh(self) -> tuple[int, int, int, int]:
        return self.left, self.top, self.right - self.left, self.bottom - self.top

    @property
    def outline(self) -> list[tuple[int, int]]:
        return [(self.left, self.top), (self.right, self.top), (self.right, self.bottom), (self.left, self.bottom)]


class Scene(NamedTuple):
    """One or two rectangles on a plain ground."""

    split: str
    number: int
    boxes: list[Box]

    def mask(self) -> np.ndarray:
        """0 for the ground, and its label plus 1 for a rectangle."""
        mask = np.zeros((HEIGHT, WIDTH), np.uint8)
        for box in self.boxes:
            mask[box.top : box.bottom, box.left : box.right] = box.label + 1
        return mask

    def colours(self) -> np.ndarray:
        return np.array(COLOURS, np.uint8)[self.mask()]

    def photo(self) -> np.ndarray:
        return self.colours() + np.random.default_rng(self.number).integers(60, 100, (HEIGHT, WIDTH, 3), np.uint8)

    def heat(self) -> np.ndarray:
        return np.where(self.mask(), 220, 40).astype(np.uint8)


def scenes(labels: int, **sizes: int) -> list[Scene]:
    """As many scenes for each split as `sizes` says, numbered on from one split to the next."""
    draw, numbers = random.Random(0), count(1)
    # Each class is rarer than the one before, so that swapping two shows in their shares.
    turns = cycle([label for last in range(labels, 0, -1) for label in range(last)])

    def box(offset: int) -> Box:
        left, top = offset + draw.randint(2, 8), draw.randint(2, 14)
        return Box(next(turns), left, top, left + draw.randint(12, 22), top + draw.randint(14, 30))

    return [
        Scene(split, number, [box(0), box(32)] if number % 2 else [box(32)])
        for split, size in sizes.items()
        for number in islice(numbers, size)
    ]


def of(items: list[Scene], *splits: str) -> list[Scene]:
    return [scene for scene in items if scene.split in splits]


def depth(near: float, far: float) -> np.ndarray:
    """A floor in metres, with a patch that has no reading."""
    metres = np.repeat(np.linspace(far, near, HEIGHT, dtype=np.float32)[:, None], WIDTH, axis=1)
    metres[20:24, :8] = 0
    return metres


def depth_units(near: float, far: float, per_metre: float) -> np.ndarray:
    return (depth(near, far) * per_metre).round().astype(np.uint16)


def portrait(identity: int, shot: int) -> np.ndarray:
    clothes = np.random.default_rng(identity + 1).integers(0, 200, (2, 1, 3), np.uint8).repeat(32, axis=0)
    return clothes + np.random.default_rng([identity + 1, shot]).integers(0, 40, (64, 32, 3), np.uint8)


def made(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def save(path: Path, pixels: np.ndarray) -> None:
    Image.fromarray(pixels).save(made(path))


def save_palette(path: Path, indices: np.ndarray) -> None:
    image = Image.fromarray(indices)
    image.putpalette([index * step % 256 for index in range(256) for step in (37, 91, 151)])
    image.save(made(path))


def save_soft(path: Path, mask: np.ndarray) -> None:
    """A black-and-white mask whose edges were smoothed by resizing."""
    image = Image.fromarray(mask * 255).resize((97, 73), Image.Resampling.BICUBIC)
    image.resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC).save(made(path))


def write(path: Path, lines: Iterable[str], end: str = "\n") -> None:
    made(path).write_bytes("".join(line + end for line in lines).encode())


def tags(**fields: object) -> str:
    return "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())


def corners(box: Box) -> str:
    return tags(xmin=box.left, ymin=box.top, xmax=box.right, ymax=box.bottom)


def voc_xml(scene: Scene, filename: str, names: Sequence[str], bndbox: Callable[[Box], str] = corners) -> list[str]:
    head = tags(filename=filename, size=tags(width=WIDTH, height=HEIGHT, depth=3), segmented=0)
    objects = [tags(name=names[box.label], truncated=0, difficult=0, bndbox=bndbox(box)) for box in scene.boxes]
    return ["<annotation>", head, *(tags(object=item) for item in objects), "</annotation>"]


def yolo_row(box: Box) -> str:
    x, y, width, height = box.xywh
    shares = (x + width / 2) / WIDTH, (y + height / 2) / HEIGHT, width / WIDTH, height / HEIGHT
    return " ".join([str(box.label), *(f"{share:.6f}" for share in shares)])


def yolo_names(names: Sequence[str]) -> list[str]:
    return ["names:", *(f"  {label}: {name}" for label, name in enumerate(names))]


def labelme_json(image: str, shapes: Iterable[tuple[str, str, Sequence[tuple[int, int]]]]) -> list[str]:
    listed: list[dict[str, Any]] = [
        {"label": name, "points": points, "group_id": None, "shape_type": kind, "flags": {}}
        for name, kind, points in shapes
    ]
    about = {"imagePath": image, "imageData": None, "imageHeight": HEIGHT, "imageWidth": WIDTH}
    return json.dumps({"version": "5.2.1", "flags": {}, "shapes": listed} | about, indent=2).splitlines()


def counts(train: list[Scene], val: list[Scene]) -> Truth:
    return {"train": len(train), "val": len(val)} if val else {"total": len(train)}


def naming(classes: list[str] | int) -> Truth:
    return {"num_classes": classes} if isinstance(classes, int) else {"classes": classes}


def box_truth(classes: list[str] | int, train: list[Scene], val: list[Scene]) -> Truth:
    boxes = [box[1:] for scene in train + val for box in scene.boxes]
    found = {"objects": len(boxes), "mean_box": np.mean(boxes, axis=0).round(1).tolist()}
    return counts(train, val) | naming(classes) | found


def mask_truth(
    classes: list[str] | int, train: list[Scene], val: list[Scene], labels: Callable[[Scene], np.ndarray] = Scene.mask
) -> Truth:
    """`labels` gives the class of each pixel, or 255 where it has none."""
    values = np.concatenate([labels(scene).ravel() for scene in train + val])
    pixels = np.bincount(values[values != 255])
    return counts(train, val) | naming(classes) | {"pixel_shares": (pixels / pixels.sum()).round(3).tolist()}


def layout(task: str) -> Callable[[Writer], Writer]:
    def register(writer: Writer) -> Writer:
        LAYOUTS.append((task, writer))
        return writer

    return register


def shots(identities: Iterable[int], cameras: Sequence[int]) -> Iterator[tuple[int, int, np.ndarray]]:
    return ((identity, camera, portrait(identity, camera)) for identity in identities for camera in cameras)


@layout("detection")
def cvat_voc(root: Path) -> Truth:
    """CVAT's Pascal VOC export of a project, whose lists are named after its subsets."""
    names, items = ["car", "person"], scenes(2, Train=13, Validation=7)
    for scene in items:
        name = f"frame_{scene.number:06}"
        save(root / f"JPEGImages/{name}.jpg", scene.photo())
        write(root / f"Annotations/{name}.xml", voc_xml(scene, f"{name}.jpg", names))
    for split in ("Train", "Validation"):
        write(root / f"ImageSets/Main/{split}.txt", (f"frame_{scene.number:06}" for scene in of(items, split)))
    write(root / "labelmap.txt", labelmap(["background", *names]))
    return box_truth(names, of(items, "Train"), of(items, "Validation"))


@layout("detection")
def train_eval_folders(root: Path) -> Truth:
    """LabelImg's files, sorted into train/ and eval/ for the TensorFlow Object Detection API."""
    names, items = ["cat", "dog"], scenes(2, train=13, eval=7)
    for scene in items:
        image = root / f"images/{scene.split}/pet_{scene.number}.jpg"
        save(image, scene.photo())
        write(image.with_suffix(".xml"), voc_xml(scene, image.name, names))
    return box_truth(names, of(items, "train"), of(items, "eval"))


@layout("detection")
def class_folder_named_train(root: Path) -> Truth:
    """LabelImg's files in a folder for each class, one of which is the railway train."""
    names, items = ["bus", "car", "train"], scenes(1, bus=6, car=6, train=6)
    for scene in items:
        image = root / f"{scene.split}/{scene.split}_{scene.number}.jpg"
        save(image, scene.photo())
        write(image.with_suffix(".xml"), voc_xml(scene, image.name, [scene.split]))
    return box_truth(names, items, [])


@layout("detection")
def yolo_folder_lists(root: Path) -> Truth:
    """Ultralytics' form of Global Wheat, whose YAML file gives each split as a list of folders."""
    items = scenes(1, farm_1=7, farm_2=6, hill_1=7, lake_1=4)
    for scene in items:
        save(root / f"images/{scene.split}/{scene.number:04}.png", scene.photo())
        write(root / f"labels/{scene.split}/{scene.number:04}.txt", map(yolo_row, scene.boxes))
    train = ["train:", "  - images/farm_1", "  - images/farm_2"]
    others = ["val:", "  - images/hill_1", "test:", "  - images/lake_1"]
    write(root / "data.yaml", ["path: ../datasets/wheat", *train, *others, *yolo_names(["wheat_head"])])
    return box_truth(["wheat_head"], of(items, "farm_1", "farm_2"), of(items, "hill_1"))


@layout("detection")
def yolo_pose(root: Path) -> Truth:
    """Ultralytics' pose format, as in Tiger-Pose: each box is followed by the x and y of its key points."""

    def row(box: Box) -> str:
        x, y, width, height = box.xywh
        points = [((x + width * step) / WIDTH, (y + height * step) / HEIGHT) for step in (0.3, 0.5, 0.7)]
        return " ".join([yolo_row(box), *(f"{x:.6f} {y:.6f}" for x, y in points)])

    items = scenes(1, train=13, val=7)
    for scene in items:
        save(root / f"{scene.split}/images/Frame_{scene.number}.jpg", scene.photo())
        write(root / f"{scene.split}/labels/Frame_{scene.number}.txt", map(row, scene.boxes))
    write(root / "data.yaml", ["train: train", "val: val", "kpt_shape: [3, 2]", *yolo_names(["tiger"])])
    return box_truth(["tiger"], of(items, "train"), of(items, "val"))


@layout("detection")
def cvat_xml(root: Path) -> Truth:
    """A project in CVAT's own format, CVAT for images 1.1, where each subset numbers its frames from 0."""
    names, items = ["person", "helmet", "vest"], scenes(3, Train=13, Validation=7)
    labels = "".join(tags(label=tags(name=name, type="rectangle", attributes="")) for name in names)
    project = tags(name="site", subsets="Train\nValidation", labels=labels)
    lines = ['<?xml version="1.0" encoding="utf-8"?>', "<annotations>", tags(version=1.1, meta=tags(project=project))]
    for task, split in enumerate(("Train", "Validation"), start=1):
        for frame, scene in enumerate(of(items, split)):
            name, size = f"frame_{frame:06}.png", f'width="{WIDTH}" height="{HEIGHT}"'
            save(root / f"images/{split}/{name}", scene.photo())
            lines.append(f'<image id="{frame}" name="{name}" subset="{split}" task_id="{task}" {size}>')
            for label, left, top, right, bottom in scene.boxes:
                place = f'xtl="{left:.2f}" ytl="{top:.2f}" xbr="{right:.2f}" ybr="{bottom:.2f}"'
                lines.append(f'  <box label="{names[label]}" source="manual" occluded="0" {place} z_order="0"></box>')
            lines.append("</image>")
    write(root / "annotations.xml", [*lines, "</annotations>"])
    return box_truth(names, of(items, "Train"), of(items, "Validation"))


@layout("detection")
def labelme(root: Path) -> Truth:
    """LabelMe's JSON file beside each image. A rectangle's two corners are in the order they were clicked."""
    names, items = ["bolt", "nut"], scenes(2, all=16)
    for scene in items:
        image = root / f"part_{scene.number:03}.jpg"
        order = -1 if scene.number % 4 == 0 else 1
        shapes = [(names[box.label], "rectangle", box.outline[::2][::order]) for box in scene.boxes]
        save(image, scene.photo())
        write(image.with_suffix(".json"), labelme_json(image.name, shapes))
    return box_truth(names, items, [])


@layout("detection")
def visdrone(root: Path) -> Truth:
    """VisDrone2019-DET: left, top, width, height, score, class from 1, truncation, occlusion. Score 0 is ignored."""
    names = ["pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle", "awning-tricycle", "bus", "motor"]
    items = scenes(5, train=13, val=7, test=4)
    for scene in items:
        folder = root / f"VisDrone2019-DET-{scene.split.replace('test', 'test-dev')}"
        name = f"{scene.number:07}_00000_d_{scene.number:07}"
        rows = [(0, 44, 9, 4, 0, 0, 0, 0), *((*box.xywh, 1, box.label + 1, 0, 0) for box in scene.boxes)]
        save(folder / f"images/{name}.jpg", scene.photo())
        write(folder / f"annotations/{name}.txt", (",".join(map(str, row)) for row in rows))
    return box_truth(names, of(items, "train"), of(items, "val"))


@layout("detection")
def paddlex_lists(root: Path) -> Truth:
    """PaddleX's split of a VOC folder: an image and its XML file on each line, and the classes in labels.txt."""
    names, items = ["wasp", "ant", "moth"], scenes(3, train=13, val=7, test=4)
    for scene in items:
        save(root / f"JPEGImages/{scene.number}.jpg", scene.photo())
        write(root / f"Annotations/{scene.number}.xml", voc_xml(scene, f"{scene.number}.jpg", names))
    for split in ("train", "val", "test"):
        numbers = [scene.number for scene in of(items, split)]
        write(root / f"{split}_list.txt", (f"JPEGImages/{number}.jpg Annotations/{number}.xml" for number in numbers))
    write(root / "labels.txt", names)
    return box_truth(names, of(items, "train"), of(items, "val"))


def labelmap(names: Sequence[str]) -> list[str]:
    rows = (f"{name}:{red},{green},{blue}::" for name, (red, green, blue) in zip(names, COLOURS, strict=False))
    return ["# label:color_rgb:parts:actions", *rows]


@layout("segmentation")
def roboflow_masks(root: Path) -> Truth:
    """Roboflow's PNG mask export: each mask beside its image, and _classes.csv in each split."""
    names, items = ["background", "crack", "pothole"], scenes(2, train=13, valid=7, test=4)
    for scene in items:
        name = f"{scene.split}/road_{scene.number}_jpg.rf.{random.Random(scene.number).getrandbits(128):032x}"
        save(root / f"{name}.jpg", scene.photo())
        save(root / f"{name}_mask.png", scene.mask())
    for split in ("train", "valid", "test"):
        rows = (f"{value}, {name}" for value, name in enumerate(names))
        write(root / f"{split}/_classes.csv", ["Pixel Value, Class", *rows])
    return mask_truth(names, of(items, "train"), of(items, "valid"))


@layout("segmentation")
def pascal_voc(root: Path) -> Truth:
    """Pascal VOC 2012: palette masks with 255 on the borders, for only some of the images."""

    def labels(scene: Scene) -> np.ndarray:
        mask = np.array([0, 7, 15, 20], np.uint8)[scene.mask()]
        return np.where(mask != np.roll(mask, 1, axis=1), np.uint8(255), mask)

    items = scenes(3, train=13, val=7, unmasked=6)
    for scene in items:
        save(root / f"JPEGImages/2008_{scene.number:06}.jpg", scene.photo())
    for scene in of(items, "train", "val"):
        save_palette(root / f"SegmentationClass/2008_{scene.number:06}.png", labels(scene))
        save_palette(root / f"SegmentationObject/2008_{scene.number:06}.png", scene.mask())
    lists = {"Segmentation/train": items[:13], "Segmentation/val": items[13:20], "Segmentation/trainval": items[:20]}
    lists |= {"Main/train": items[::2], "Main/val": items[1::2], "Main/trainval": items}
    for name, listed in lists.items():
        write(root / f"ImageSets/{name}.txt", (f"2008_{scene.number:06}" for scene in listed))
    return mask_truth(21, of(items, "train"), of(items, "val"), labels)


@layout("segmentation")
def images_and_masks(root: Path) -> Truth:
    """The usual folders for a U-Net: images/, and masks/ of 0 and 255 under the same names."""
    items = scenes(1, all=16)
    for scene in items:
        save(root / f"images/{scene.number:03}.jpg", scene.photo())
        save(root / f"masks/{scene.number:03}.png", scene.mask() * 255)
    return mask_truth(2, items, [])


@layout("segmentation")
def jpeg_masks(root: Path) -> Truth:
    """Kvasir-SEG, whose black-and-white masks are JPEGs, with values near 0 and 255 along the edges."""
    items = scenes(1, all=16)
    for scene in items:
        save(root / f"images/cju{scene.number:05}.jpg", scene.photo())
        mask = Image.fromarray(scene.mask() * 255).convert("RGB")
        mask.save(made(root / f"masks/cju{scene.number:05}.jpg"), quality=95)
    return mask_truth(2, items, [])


def pair_lists(root: Path, items: list[Scene], masks: str) -> None:
    for split in ("train", "val"):
        numbers = [scene.number for scene in of(items, split)]
        write(root / f"{split}.txt", (f"images/{number}.jpg {masks}/{number}.png" for number in numbers))


@layout("segmentation")
def listed_soft_masks(root: Path) -> Truth:
    """Black-and-white masks with anti-aliased edges, as DUTS has, in lists of an image and its mask."""
    items = scenes(1, train=13, val=7)
    for scene in items:
        save(root / f"images/{scene.number}.jpg", scene.photo())
        save_soft(root / f"masks/{scene.number}.png", scene.mask())
    pair_lists(root, items, "masks")
    return mask_truth(2, of(items, "train"), of(items, "val"))


@layout("segmentation")
def paddleseg_lists(root: Path) -> Truth:
    """PaddleSeg's lists of an image and its mask, with the classes in labels.txt."""
    names, items = ["background", "disc", "cup"], scenes(2, train=13, val=7)
    for scene in items:
        save(root / f"images/{scene.number}.jpg", scene.photo())
        save_palette(root / f"annotations/{scene.number}.png", scene.mask())
    pair_lists(root, items, "annotations")
    write(root / "labels.txt", names)
    return mask_truth(names, of(items, "train"), of(items, "val"))


@layout("segmentation")
def ade20k(root: Path) -> Truth:
    """ADEChallengeData2016, cut to four classes: objectInfo150.txt numbers them from 1, and 0 is unlabelled."""
    names, items = ["wall", "sky", "tree", "chair"], scenes(4, training=13, validation=7)
    stems = [f"ADE_{'train' if scene.split == 'training' else 'val'}_{scene.number:08}" for scene in items]
    for scene, stem in zip(items, stems, strict=True):
        save(root / f"images/{scene.split}/{stem}.jpg", scene.photo())
        save(root / f"annotations/{scene.split}/{stem}.png", scene.mask())
    rows = (f"{value}\t0.2500\t5\t3\t{name}" for value, name in enumerate(names, start=1))
    write(root / "objectInfo150.txt", ["Idx\tRatio\tTrain\tVal\tName", *rows])
    write(root / "sceneCategories.txt", (f"{stem} street" for stem in stems))
    # In eight bits, 0 less 1 is 255.
    return mask_truth(names, of(items, "training"), of(items, "validation"), lambda scene: scene.mask() - 1)


@layout("segmentation")
def cvat_colour_masks(root: Path) -> Truth:
    """CVAT's Segmentation Mask 1.1 export of a task: RGB masks, whose colours labelmap.txt names."""
    names, items = ["background", "leaf", "fruit", "stem"], scenes(3, default=16)
    for scene in items:
        save(root / f"JPEGImages/plant_{scene.number}.jpg", scene.photo())
        save(root / f"SegmentationClass/plant_{scene.number}.png", scene.colours())
        instances = [box._replace(label=order) for order, box in enumerate(scene.boxes)]
        save(root / f"SegmentationObject/plant_{scene.number}.png", scene._replace(boxes=instances).colours())
    write(root / "ImageSets/Segmentation/default.txt", (f"plant_{scene.number}" for scene in items))
    write(root / "labelmap.txt", labelmap(names))
    return mask_truth(names, items, [])


@layout("segmentation")
def coco_polygons(root: Path) -> Truth:
    """COCO's instances files, with gaps in the category ids. What no polygon covers is the background."""
    names, ids, items = ["person", "car", "dog"], [1, 3, 18], scenes(3, train2017=13, val2017=7)
    categories = [{"id": number, "name": name} for number, name in zip(ids, names, strict=True)]
    for split in ("train2017", "val2017"):
        images: list[dict[str, Any]] = []
        found: list[dict[str, Any]] = []
        for scene in of(items, split):
            name = f"{scene.number:012}.jpg"
            save(root / split / name, scene.photo())
            images.append({"id": scene.number, "file_name": name, "width": WIDTH, "height": HEIGHT})
            for box in scene.boxes:
                polygon = [value for point in box.outline for value in point]
                shape = {"segmentation": [polygon], "bbox": box.xywh, "area": box.xywh[2] * box.xywh[3], "iscrowd": 0}
                found.append({"id": len(found) + 1, "image_id": scene.number, "category_id": ids[box.label]} | shape)
        content = {"images": images, "annotations": found, "categories": categories}
        write(root / f"annotations/instances_{split}.json", [json.dumps(content)])
    return mask_truth(["background", *names], of(items, "train2017"), of(items, "val2017"))


def nyu_frame(folder: Path, room: str, scene: Scene) -> str:
    """Writes an image and its depth in millimetres, and gives the start of their line in a list."""
    image, target = f"{room}/rgb_{scene.number:05}.jpg", f"{room}/sync_depth_{scene.number:05}.png"
    save(folder / image, scene.photo())
    save(folder / target, depth_units(1, 8, 1000))
    return f"{image} {target}"


@layout("depth")
def newcrfs_nyu(root: Path) -> Truth:
    """NYU Depth v2 with NeWCRFs' lists: each starts from another folder, and training lines add a filled-in map."""
    items, train = scenes(2, train=13, test=7), []
    for scene in of(items, "train"):
        room = f"bedroom_{scene.number % 2:04}"
        dense = f"{room}/dense/sync_depth_dense_{scene.number:05}.png"
        save(root / "sync" / dense, depth_units(1, 8, 1000).max(axis=1, keepdims=True).repeat(WIDTH, axis=1))
        train.append(f"{nyu_frame(root / 'sync', room, scene)} {dense}")
    test = [f"{nyu_frame(root / 'official_splits/test', 'bathroom', scene)} 518.8579" for scene in of(items, "test")]
    write(root / "nyudepthv2_train_files_with_gt_dense.txt", train)
    write(root / "nyudepthv2_test_files_with_gt.txt", test)
    return {"train": 13, "val": 7, "depth_range": [1, 8]}


@layout("depth")
def newcrfs_kitti(root: Path) -> Truth:
    """KITTI with NeWCRFs' Eigen lists, which leave the date's folder out of a map's path and give None for no map."""
    items = scenes(2, train=13, test=8)
    for split, number in (("train", 57), ("test", 2)):
        date, drive, lines = "2011_09_26", f"2011_09_26_drive_{number:04}_sync", []
        for scene in of(items, split):
            image = f"{date}/{drive}/image_02/data/{scene.number:010}.png"
            target = f"{drive}/proj_depth/groundtruth/image_02/{scene.number:010}.png"
            save(root / image, scene.photo())
            if scene is items[-1]:
                target = "None"
            else:
                save(root / date / target, depth_units(4, 70, 256))
            lines.append(f"{image} {target} 721.5377")
        write(root / f"eigen_{split}_files_with_gt.txt", lines)
    return {"train": 13, "val": 7, "depth_range": [4, 70], "settings": {"data.depth_scale": 256, "data.max_depth": 80}}


@layout("depth")
def bts_tree(root: Path) -> Truth:
    """NYU Depth v2's official splits as BTS extracts them: a folder for each kind of room, and no list."""
    for scene in scenes(2, train=13, test=7):
        nyu_frame(root / scene.split, ("kitchen", "office")[scene.number % 2], scene)
    return {"train": 13, "val": 7, "depth_range": [1, 8]}


@layout("depth")
def densedepth_csv(root: Path) -> Truth:
    """DenseDepth's nyu_data.zip: training maps have 8 bits with 255 for 10 m, and test maps are in millimetres."""
    items = scenes(2, train=13, test=7)
    patterns = {
        "train": "data/nyu2_train/kitchen_0001_out/{0}.jpg,data/nyu2_train/kitchen_0001_out/{0}.png",
        "test": "data/nyu2_test/{0:05}_colors.png,data/nyu2_test/{0:05}_depth.png",
    }
    maps = {"train": depth_units(2, 8, 25.5).astype(np.uint8), "test": depth_units(2, 8, 1000)}
    for split, pattern in patterns.items():
        for scene in of(items, split):
            image, target = pattern.format(scene.number).split(",")
            save(root / image, scene.photo())
            save(root / target, maps[split])
        write(root / f"data/nyu2_{split}.csv", (pattern.format(scene.number) for scene in of(items, split)))
    return {"train": 13, "val": 7, "depth_range": [2, 8]}


@layout("depth")
def rgb_and_depth(root: Path) -> Truth:
    """An RGB-D recording as BundleSDF takes it: rgb/, and depth/ in millimetres under the same names."""
    for scene in scenes(2, all=16):
        save(root / f"rgb/{scene.number:06}.png", scene.photo())
        save(root / f"depth/{scene.number:06}.png", depth_units(0.5, 4, 1000))
    return {"total": 16, "depth_range": [0.5, 4]}


@layout("depth")
def tum_rgbd(root: Path) -> Truth:
    """A TUM RGB-D sequence: images and maps pair by the nearest time, and the first image has no map within 0.02 s."""
    times: dict[str, list[str]] = {"rgb": [], "depth": []}
    for scene in scenes(2, all=17):
        time = 1305031100 + scene.number / 30 - (scene.number == 1) / 5
        times["rgb"].append(f"{time:.6f}")
        save(root / f"rgb/{time:.6f}.png", scene.photo())
        if scene.number > 1:
            times["depth"].append(f"{time + 0.011:.6f}")
            save(root / f"depth/{time + 0.011:.6f}.png", depth_units(0.5, 4, 5000))
    for kind, listed in times.items():
        write(root / f"{kind}.txt", ["# timestamp filename", *(f"{time} {kind}/{time}.png" for time in listed)])
    poses = (f"{time} 0 0 0 0 0 0 1" for time in times["rgb"])
    write(root / "groundtruth.txt", ["# timestamp tx ty tz qx qy qz qw", *poses])
    return {"total": 16, "depth_range": [0.5, 4], "settings": {"data.depth_scale": 5000}}


@layout("depth")
def diode_npy(root: Path) -> Truth:
    """DIODE: beside each image, NumPy files of its depth in metres and of where that is valid."""
    for scene in scenes(2, train=13, val=7):
        place = int(scene.split == "val")
        folder = root / f"{scene.split}/indoors/scene_{place:05}/scan_{place:05}"
        name = f"{place:05}_{place:05}_indoors_{scene.number * 10:03}_000"
        save(folder / f"{name}.png", scene.photo())
        np.save(folder / f"{name}_depth.npy", depth(1.5, 9)[..., None])
        np.save(folder / f"{name}_depth_mask.npy", (depth(1.5, 9) > 0).astype(np.float32))
    return {"train": 13, "val": 7, "depth_range": [1.5, 9]}


@layout("reid")
def train_query_gallery(root: Path) -> Truth:
    """Market-1501 as Person_reID_baseline_pytorch prepares it: a folder for each identity, and -1 for junk."""
    splits = {"train": shots(range(1, 6), [1, 2, 3]), "query": shots([6, 7, 8], [1])}
    for split, found in (splits | {"gallery": shots([-1, 6, 7, 8], [2, 3])}).items():
        for identity, camera, pixels in found:
            name = "-1" if identity < 0 else f"{identity:04}"
            save(root / f"{split}/{name}/{name}_c{camera}s1_000151_01.jpg", pixels)
    return {"train": 15, "val": 9, "queries": 3, "identities": 5}


@layout("reid")
def flat_split_folders(root: Path) -> Truth:
    """DeepChange: its five folders are splits, not identities. A file's name starts with its person and camera."""
    splits = {"train-set": shots(range(1, 6), [1, 2, 3])}
    splits |= {"val-set-query": shots([6, 7, 8], [1]), "val-set-gallery": shots([6, 7, 8], [2, 3])}
    splits |= {"test-set-query": shots([9, 10], [1]), "test-set-gallery": shots([9, 10], [2, 3])}
    for split, found in splits.items():
        names = []
        for identity, camera, pixels in found:
            names.append(f"p{identity:04}_c{camera:02}_20200101_120000_0151_bbox.jpg")
            save(root / split / names[-1], pixels)
        write(root / f"{split}-bbox.txt", (f"{name},{tracklet}" for tracklet, name in enumerate(names)))
    return {"train": 15, "val": 9, "queries": 3, "identities": 5}


@layout("fusion")
def llvip(root: Path) -> Truth:
    """LLVIP: train/ and test/ below each camera's folder, and one folder of VOC files for both."""
    items = scenes(1, train=13, test=7)
    for scene in items:
        name = f"{1 if scene.split == 'train' else 19:02}{scene.number:04}"
        save(root / f"visible/{scene.split}/{name}.jpg", scene.photo())
        save(root / f"infrared/{scene.split}/{name}.jpg", np.dstack([scene.heat()] * 3))
        write(root / f"Annotations/{name}.xml", voc_xml(scene, f"{name}.jpg", ["person"]))
    return box_truth(["person"], of(items, "train"), of(items, "test"))


@layout("fusion")
def kaist(root: Path) -> Truth:
    """KAIST: visible/ and lwir/ in each video, boxes as x, y, w and h, and lists that leave some frames out."""

    def bndbox(box: Box) -> str:
        return tags(**dict(zip("xywh", box.xywh, strict=True)))

    names, items = ["cyclist", "people", "person"], scenes(3, set00=9, set01=8, set06=9)
    listed: dict[str, dict[str, Scene]] = {"train-all-02": {}, "test-all-20": {}}
    for part, split in (("set00", "train-all-02"), ("set01", "train-all-02"), ("set06", "test-all-20")):
        for frame, scene in enumerate(of(items, part)):
            video, name = f"{part}/V000", f"I{frame:05}"
            save(root / f"images/{video}/visible/{name}.jpg", scene.photo())
            save(root / f"images/{video}/lwir/{name}.jpg", np.dstack([scene.heat()] * 3))
            write(root / f"annotations-xml-new/{video}/{name}.xml", voc_xml(scene, f"{video}/{name}", names, bndbox))
            if frame >= 2:
                listed[split][f"{video}/{name}"] = scene
    for split, frames in listed.items():
        write(root / f"imageSets/{split}.txt", frames)
    return box_truth(names, [*listed["train-all-02"].values()], [*listed["test-all-20"].values()])


@layout("fusion")
def flir_aligned(root: Path) -> Truth:
    """The aligned FLIR ADAS set: both cameras in one folder, with labels and lists named after the thermal image."""
    names, items = ["bicycle", "car", "person"], scenes(3, train=13, validation=7)
    for scene in items:
        name = f"FLIR_{scene.number:05}"
        save(root / f"JPEGImages/{name}_RGB.jpg", scene.photo())
        save(root / f"JPEGImages/{name}_PreviewData.jpeg", scene.heat())
        write(root / f"Annotations/{name}_PreviewData.xml", voc_xml(scene, f"{name}_PreviewData.jpeg", names))
    for split in ("train", "validation"):
        write(root / f"align_{split}.txt", (f"FLIR_{scene.number:05}_PreviewData" for scene in of(items, split)))
    return box_truth(names, of(items, "train"), of(items, "validation"))


@layout("fusion")
def roadscene(root: Path) -> Truth:
    """RoadScene: crop_LR_visible/ and cropinfrared/ are the aligned pairs, and nothing is labelled."""
    for scene in scenes(2, all=12):
        name = f"FLIR_{scene.number:05}.jpg"
        save(root / "crop_LR_visible" / name, scene.photo())
        save(root / "cropinfrared" / name, scene.heat())
        save(root / "crop_HR_visible" / name, scene.photo().repeat(2, axis=0).repeat(2, axis=1))
        save(root / "infrared" / name, np.pad(scene.heat(), 4, mode="edge"))
    return {"refuse": "label"}


@layout("fusion")
def thermal_16_bit(root: Path) -> Truth:
    """A FLIR camera's raw frames: 16-bit TIFFs whose counts fill a narrow band, with YOLO labels."""
    names, items = ["person", "car"], scenes(2, all=16)
    for scene in items:
        name = f"FLIR_{scene.number:05}"
        save(root / f"rgb/{name}.jpg", scene.photo())
        save(root / f"thermal/{name}.tiff", 7000 + 4 * scene.heat().astype(np.uint16))
        write(root / f"labels/{name}.txt", map(yolo_row, scene.boxes))
    write(root / "classes.txt", names)
    return box_truth(names, items, []) | {"infrared_spread": 100}
