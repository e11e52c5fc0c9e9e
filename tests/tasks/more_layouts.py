"""Further layouts of the kinds in layouts.py, with truths of the same form. `refuse` may come with the `cure`."""

import json

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from tests.tasks.layouts import (
    COLOURS,
    HEIGHT,
    WIDTH,
    box_truth,
    depth,
    depth_units,
    labelme_json,
    made,
    mask_truth,
    of,
    portrait,
    save,
    save_palette,
    scenes,
    shots,
    tags,
    voc_xml,
    write,
    yolo_row,
)

MORE = {}
NAMES = ["cat", "dog"]
ITEMS = scenes(2, train=5, val=3, test=2)
TRAIN, VAL, USED = of(ITEMS, "train"), of(ITEMS, "val"), of(ITEMS, "train", "val")
BOXES, MASKS = box_truth(NAMES, TRAIN, VAL), mask_truth(3, TRAIN, VAL)
NAMED_MASKS = mask_truth(["background", *NAMES], TRAIN, VAL)
DEPTHS = {"train": 5, "val": 3, "depth_range": [1, 8]}
SEARCH = {"train": 15, "val": 9, "queries": 3, "identities": 5}


def case(task, name, truth, *steps):
    def writer(root):
        for step in steps:
            step(root)
        return truth

    MORE[f"{task}-{name}"] = task, writer


def unsplit(truth):
    return {key: value for key, value in truth.items() if key not in ("train", "val")} | {"total": len(USED)}


def refused(message, truth=None, **cure):
    return (truth or {}) | {"refuse": message, "cure": cure}


def each(pattern, content, items=ITEMS, **splits):
    """A step that writes a file for each scene. `{s}` is its split, or that split's name in `splits`."""

    def step(root):
        for scene in items:
            path, made_of = (
                root / pattern.format(s=splits.get(scene.split, scene.split), n=scene.number),
                content(scene),
            )
            if path.suffix == ".npy":
                np.save(made(path), made_of)
            else:
                (save if isinstance(made_of, np.ndarray) else write)(path, made_of)

    return step


def text(path, *lines):
    return lambda root: write(root / path, lines)


def lists(pattern, line, head=(), **splits):
    def step(root):
        for split in ("train", "val", "test"):
            rows = [
                row
                for scene in of(ITEMS, split)
                for row in (line(scene) if callable(line) else [line.format(n=scene.number, s=split)])
            ]
            write(root / pattern.format(s=splits.get(split, split)), [*head, *rows])

    return step


def photos(pattern, items=ITEMS, **splits):
    return each(pattern, lambda scene: scene.photo(), items, **splits)


def masks(pattern, items=ITEMS, **splits):
    return each(pattern, lambda scene: scene.mask(), items, **splits)


def coloured(pattern):
    return each(pattern, lambda scene: scene.colours())


def millimetres(pattern, items=ITEMS):
    return each(pattern, lambda scene: depth_units(1, 8, 1000), items)


def metres(scene):
    return depth(1, 8)


def heat(pattern):
    return each(pattern, lambda scene: scene.heat())


def voc(pattern, items=ITEMS, **splits):
    return each(pattern, lambda scene: voc_xml(scene, "", NAMES), items, **splits)


def yolo(pattern, **splits):
    return each(pattern, lambda scene: map(yolo_row, scene.boxes), **splits)


def rows(form):
    def of_scene(scene):
        for box in scene.boxes:
            shares = {"l": box.left / WIDTH, "t": box.top / HEIGHT, "r": box.right / WIDTH, "b": box.bottom / HEIGHT}
            yield form.format(n=scene.number, s=scene.split, name=NAMES[box.label], box=box, **shares)

    return of_scene


def coco(path, items, file_name="{n}.jpg", segmentation=lambda scene, box: [sum(box.outline, ())]):
    images = [{"id": one.number, "file_name": file_name.format(n=one.number, s=one.split)} for one in items]
    found = [
        {"image_id": one.number, "category_id": box.label + 1, "bbox": box.xywh, "segmentation": segmentation(one, box)}
        for one in items
        for box in one.boxes
    ]
    categories = [{"id": number, "name": name} for number, name in enumerate(NAMES, start=1)]
    return text(path, json.dumps({"images": images, "annotations": found, "categories": categories}))


def run_lengths(scene, box):
    encoded = coco_mask.encode(np.asfortranarray(scene._replace(boxes=[box]).mask() > 0, np.uint8))
    return encoded | {"counts": encoded["counts"].decode()}


def plain_run_lengths(scene, box):
    pixels = (scene._replace(boxes=[box]).mask() > 0).ravel("F")
    return {"size": [HEIGHT, WIDTH], "counts": np.diff([0, *np.flatnonzero(np.diff(pixels)) + 1, pixels.size]).tolist()}


def cvat(path, items, shape):
    images = [
        f'<image name="{one.number}.jpg" width="{WIDTH}" height="{HEIGHT}">{"".join(rows(shape)(one))}</image>'
        for one in items
    ]
    labels = tags(meta=tags(task=tags(labels="".join(tags(label=tags(name=name)) for name in NAMES))))
    return text(path, "<annotations>", labels, *images, "</annotations>")


CORNERS = "{box.left},{box.top},{box.right},{box.bottom}"
XYWH = "{box.xywh[0]},{box.xywh[1]},{box.xywh[2]},{box.xywh[3]}"
CLASSES = text("classes.txt", *NAMES)
FLAT_VOC = photos("JPEGImages/{n}.jpg"), voc("Annotations/{n}.xml")
SPELT = {"train": "Training", "val": "Validation", "test": "Testing"}

case("detection", "camel-case-splits", BOXES, photos("{s}Set/{n}.jpg", **SPELT), voc("{s}Set/{n}.xml", **SPELT))
case(
    "detection",
    "splits-below-a-wrapper-named-test",
    BOXES,
    photos("test_data/{s}/{n}.jpg"),
    voc("test_data/{s}/{n}.xml"),
)
case("detection", "class-train-inside-splits", BOXES, photos("{s}/train/{n}.jpg"), voc("{s}/train/{n}.xml"))
case("detection", "split-in-the-names", BOXES, photos("all/{s}_{n}.jpg"), voc("all/{s}_{n}.xml"))
case("detection", "lists-of-held-out-only", BOXES, *FLAT_VOC, lists("{s}.txt", "{n}", train="unused"))
case(
    "detection",
    "lists-of-folders",
    BOXES,
    photos("clips/video{n}/0.jpg"),
    voc("clips/video{n}/0.xml"),
    lists("{s}_videos.txt", "video{n}"),
)
case(
    "detection",
    "table-of-splits",
    BOXES,
    *FLAT_VOC,
    text("meta.csv", "file,split", *(f"{one.number}.jpg,{one.split}" for one in ITEMS)),
)
case(
    "detection",
    "json-of-splits",
    BOXES,
    *FLAT_VOC,
    text("splits.json", json.dumps({name: [one.number for one in of(ITEMS, name)] for name in SPELT})),
)
case(
    "detection",
    "lists-for-each-class",
    BOXES,
    *FLAT_VOC,
    lists("ImageSets/Main/{s}.txt", "{n}"),
    lists("ImageSets/Main/train_{s}.txt", "{n} -1"),
)
case(
    "detection",
    "folds",
    refused("data.train_split=a/train.txt", BOXES, train_split="a/train.txt", val_split="a/val.txt"),
    *FLAT_VOC,
    lists("a/{s}.txt", "{n}"),
    lists("b/{s}.txt", "{n}", train="val", val="train"),
)
case(
    "detection",
    "unknown-second-folder",
    refused("data.val_split=night", BOXES, val_split="night"),
    photos("{s}/{n}.jpg", USED, val="night"),
    voc("{s}/{n}.xml", USED, val="night"),
)
case(
    "detection",
    "only-tests",
    refused("never trains", unsplit(BOXES), train_split="."),
    photos("test/{n}.jpg", USED),
    voc("test/{n}.xml", USED),
)
case(
    "detection",
    "lists-of-nothing",
    refused("look like the lists of a split"),
    *FLAT_VOC,
    lists("{s}Split.txt", "sequence{n}", **SPELT),
)
case(
    "detection",
    "darknet",
    BOXES,
    photos("obj_{s}_data/{n}.jpg", **SPELT),
    yolo("obj_{s}_data/{n}.txt", **SPELT),
    lists("{s}.txt", "data/obj/{n}.jpg", **SPELT),
    text("obj.names", *NAMES),
)
case(
    "detection",
    "nested-yaml",
    BOXES,
    photos("set/{s}/images/a/{n}.jpg", val="b2"),
    yolo("set/{s}/labels/a/{n}.txt", val="b2"),
    text("set/pets.yaml", "train: /content/set/train/images", "val: ../b2/images", "names: [cat, dog]"),
)
case(
    "detection",
    "pose-without-yaml",
    BOXES,
    photos("{s}/{n}.jpg"),
    each("{s}/{n}.txt", lambda one: (f"{yolo_row(box)} 0.5 0.5 2 0 0 0" for box in one.boxes)),
    CLASSES,
)
case("detection", "one-coco-file-and-folders", BOXES, photos("{s}/{n}.jpg"), coco("all.json", ITEMS, "{s}/{n}.jpg"))
case(
    "detection",
    "one-coco-file-and-lists",
    BOXES,
    photos("img/{n}.jpg"),
    coco("all.json", ITEMS),
    lists("{s}.txt", "{n}.jpg"),
)
case(
    "detection",
    "coco-subsets",
    BOXES,
    photos("images/{s}/{n}.jpg", **SPELT),
    *(coco(f"annotations/instances_{name}.json", of(ITEMS, split)) for split, name in SPELT.items()),
)
case(
    "detection",
    "coco-without-training",
    refused("held out"),
    photos("img/{n}.jpg"),
    coco("val.json", VAL),
    coco("test.json", TRAIN),
)
case(
    "detection",
    "cvat-file-for-each-split",
    BOXES,
    photos("img/{n}.jpg"),
    *(
        cvat(
            f"{split}.xml",
            of(ITEMS, split),
            '<box label="{name}" xtl="{box.left}" ytl="{box.top}" xbr="{box.right}" ybr="{box.bottom}"/>',
        )
        for split in SPELT
    ),
)
case(
    "detection",
    "tensorflow-csv",
    BOXES,
    photos("{s}/{n}.jpg"),
    lists(
        "{s}/_annotations.csv",
        rows("{n}.jpg,64,48,{name}," + CORNERS),
        ["filename,width,height,class,xmin,ymin,xmax,ymax"],
    ),
)
case(
    "detection",
    "open-images-csv",
    BOXES,
    photos("data/{n}.jpg"),
    lists("{s}-annotations-bbox.csv", rows("{n},{name},{l},{r},{t},{b}"), ["ImageID,LabelName,XMin,XMax,YMin,YMax"]),
)
case(
    "detection",
    "csv-with-bbox",
    BOXES | {"classes": ["object"]},
    photos("img/{n}.jpg"),
    lists("{s}.csv", rows('{n},64,48,"[' + XYWH + ']"'), ["image_id,width,height,bbox"]),
)
case(
    "detection",
    "csv-with-splits",
    BOXES,
    photos("img/{n}.jpg"),
    text(
        "boxes.csv",
        "image,x,y,width,height,label,split",
        *(row for one in ITEMS for row in rows("{n}.jpg," + XYWH + ",{name},{s}")(one)),
    ),
)
case(
    "detection",
    "csv-without-header",
    refused("data.columns", BOXES, columns=["image", "xmin", "ymin", "xmax", "ymax", "class"]),
    photos("img/{n}.jpg"),
    lists("{s}.csv", rows("img/{n}.jpg," + CORNERS + ",{name}")),
)
case(
    "detection",
    "kitti-rows",
    refused("data.columns", BOXES, columns=["class", "_", "xmin", "ymin", "xmax", "ymax"]),
    photos("{s}/image_2/{n}.png"),
    each("{s}/label_2/{n}.txt", rows("{name} 0.00 " + CORNERS.replace(",", " ") + " 1.5")),
)

for name, image, mask in [
    ("joined-words", "{s}/{n}.png", "{s}annot/{n}.png"),
    ("mmseg", "img_dir/{s}/{n}.jpg", "ann_dir/{s}/{n}.png"),
    ("unknown-suffix", "{s}/frame{n}.png", "{s}_labels/frame{n}_L.png"),
    ("unknown-suffixes", "{s}/images/{n}_ortho.tif", "{s}/1st_manual/{n}_manual1.gif"),
    ("prefixes", "{s}/img_{n}.jpg", "{s}/mask_{n}.png"),
    ("unpadded", "{s}/images/a_{n:03}.jpg", "{s}/gt/b_{n}.png"),
    ("challenge", "Task1-2_{s}_Input/X_{n}.jpg", "Task1_{s}_GroundTruth/X_{n}_segmentation.png"),
    ("photographs-of-masks", "images/{s}/mask_{n}.jpg", "labels/{s}/mask_{n}.png"),
    ("masks-named-image", "{s}/images/image_{n}.png", "{s}/masks/image_{n}.png"),
    ("only-masks-are-split", "JPEGImages/{n}.jpg", "masks/{s}/{n}.png"),
    ("only-images-are-split", "images/{s}/{n}.jpg", "annotations/trimaps/{n}.png"),
    ("scenes-number-alike", "{s}/scene_{n}/rgb/0.png", "{s}/scene_{n}/semantic/0.png"),
    ("by-extension", "{s}/{n}.jpg", "{s}/{n}.png"),
    ("arrays", "{s}/images/{n}.jpg", "{s}/masks/{n}.npy"),
]:
    case("segmentation", name, MASKS, photos(image), masks(mask))
PARALLEL = photos("images/{s}/{n}.jpg"), masks("masks/{s}/{n}.png")
for name, path, lines in [
    ("numbered", "labels.txt", ["0 background", "1 cat", "2 dog"]),
    ("labelme-list", "labels.txt", ["__ignore__", "background", "cat", "dog"]),
    ("without-background", "class_names.txt", NAMES),
    ("id2label", "id2label.json", ['{"0": "background", "2": "dog", "1": "cat"}']),
    ("name-first", "dataset.json", ['{"labels": {"background": 0, "cat": 1, "dog": 2}}']),
    ("with-void", "classes.csv", ["id;name", "0;background", "1;cat", "2;dog", "255;void"]),
]:
    case("segmentation", name, NAMED_MASKS, *PARALLEL, text(path, *lines))
for name, path, head, row in [
    ("class-dict", "class_dict.csv", ["name,r,g,b"], "{0},{1},{2},{3}"),
    ("colours-first", "label_colors.txt", [], "{1} {2} {3}\t{0}"),
    ("hex", "classes.csv", ["Class,Color"], "{0},#{1:02x}{2:02x}{3:02x}"),
]:
    table = text(
        path, *head, *(row.format(name, *colour) for name, colour in zip(["background", *NAMES], COLOURS, strict=False))
    )
    case("segmentation", name, NAMED_MASKS, photos("{s}/{n}_sat.jpg"), coloured("{s}/{n}_mask.png"), table)
TWO = mask_truth(2, TRAIN, VAL, lambda scene: (scene.mask() > 0).astype(np.uint8))
GREYS = each("masks/{s}/{n}.png", lambda scene: np.array([0, 128, 255], np.uint8)[scene.mask()])
case(
    "segmentation",
    "short-split-names",
    mask_truth(3, TRAIN, VAL),
    photos("X-{s}/X-{s}-Image/{n}.jpg", USED, train="TR", val="TE"),
    masks("X-{s}/X-{s}-Mask/{n}.png", USED, train="TR", val="TE"),
)
case(
    "segmentation",
    "red-on-black",
    TWO,
    PARALLEL[0],
    each("masks/{s}/{n}.png", lambda one: np.array(COLOURS, np.uint8)[(one.mask() > 0) * 1]),
)
case("segmentation", "colours-without-a-table", refused("data.class_file"), PARALLEL[0], coloured("masks/{s}/{n}.png"))
case("segmentation", "greys-without-a-table", refused("shades of grey"), PARALLEL[0], GREYS)
case(
    "segmentation",
    "greys-with-a-table",
    NAMED_MASKS,
    PARALLEL[0],
    GREYS,
    text("classes.txt", "0 background", "128 cat", "255 dog"),
)
case(
    "segmentation",
    "table-from-one",
    refused("0 background", mask_truth(NAMES, TRAIN, VAL, lambda one: one.mask() - 1), ignore_index=0),
    *PARALLEL,
    text("classes.csv", "id,name", "1,cat", "2,dog"),
)
case(
    "segmentation",
    "two-kinds-of-mask",
    refused("data.mask_files", MASKS, mask_files="1st_manual"),
    photos("{s}/images/{n}.tif"),
    masks("{s}/1st_manual/{n}_manual1.png"),
    each("{s}/mask/{n}_mask.png", lambda one: one.heat()),
)
case(
    "segmentation",
    "unknown-folders",
    refused("data.mask_files", MASKS, image_files="A", mask_files="B"),
    photos("{s}/A/{n}.png"),
    masks("{s}/B/{n}.png"),
)
case(
    "segmentation",
    "only-instances",
    refused("no image .* has a mask"),
    PARALLEL[0],
    masks("instance_masks/{s}/{n}.png"),
)
case(
    "segmentation",
    "beside-colours-and-instances",
    MASKS,
    photos("img/{s}/{n}.png"),
    masks("gt/{s}/{n}_labels.png"),
    coloured("gt/{s}/{n}_color.png"),
    heat("gt/{s}/{n}_instanceIds.png"),
)
case(
    "segmentation",
    "names-with-columns",
    MASKS,
    photos("images/{n}.jpg"),
    masks("annotations/{n}.png"),
    lists("annotations/{s}.txt", "{n} 1 1 1"),
)
case(
    "segmentation",
    "three-columns",
    MASKS,
    photos("a/{n}.jpg"),
    millimetres("depth/{n}.png"),
    masks("label/{n}.png"),
    lists("{s}.txt", "a/{n}.jpg depth/{n}.png label/{n}.png"),
)
case(
    "segmentation",
    "table-of-pairs",
    MASKS,
    photos("a/{n}.jpg"),
    masks("b/{n}.png"),
    text(
        "metadata.csv",
        "id,split,image,mask",
        *(f"{one.number},{one.split},a/{one.number}.jpg,b/{one.number}.png" for one in ITEMS),
    ),
)
for name, outline in [("coco-run-lengths", run_lengths), ("coco-plain-run-lengths", plain_run_lengths)]:
    case(
        "segmentation",
        name,
        NAMED_MASKS,
        photos("{s}/{n}.jpg"),
        *(coco(f"{split}/_annotations.coco.json", of(ITEMS, split), segmentation=outline) for split in SPELT),
    )
case(
    "segmentation",
    "labelme",
    NAMED_MASKS,
    photos("{s}/{n}.jpg"),
    each(
        "{s}/{n}.json",
        lambda one: labelme_json("..\\x.jpg", [(NAMES[box.label], "polygon", box.outline) for box in one.boxes]),
    ),
)
case(
    "segmentation",
    "yolo-polygons",
    NAMED_MASKS,
    photos("{s}/images/{n}.jpg"),
    each("{s}/labels/{n}.txt", rows("{box.label} {l} {t} {r} {t} {r} {b} {l} {b}")),
    CLASSES,
)
case(
    "segmentation",
    "cvat-polygons",
    NAMED_MASKS,
    photos("{s}/{n}.jpg"),
    cvat(
        "annotations.xml",
        ITEMS,
        '<polygon label="{name}" points="{box.left},{box.top};{box.right},{box.top};'
        '{box.right},{box.bottom};{box.left},{box.bottom}"/>',
    ),
)
case("segmentation", "only-boxes", refused("has a box but no outline"), photos("{s}/{n}.jpg"), yolo("{s}/{n}.txt"))


def split_table(path, header, row, items=ITEMS):
    return text(path, header, *(row.format(n=one.number, s=one.split) for one in items))


case(
    "segmentation",
    "list-for-each-side",
    MASKS,
    photos("images/{n}.jpg"),
    masks("masks/{n}.png"),
    lists("{s}_images.txt", "images/{n}.jpg"),
    lists("{s}_masks.txt", "masks/{n}.png"),
)
LETTERED = photos("a/{n}.jpg"), masks("b/{n}.png")
case(
    "segmentation",
    "mask-column-first",
    MASKS,
    *LETTERED,
    split_table("all.csv", "mask,image,split", "b/{n}.png,a/{n}.jpg,{s}"),
)
case(
    "segmentation",
    "row-of-no-split",
    refused("all.csv, line 3: the column of splits"),
    *LETTERED,
    split_table(
        "all.csv",
        "image,mask,split",
        "a/{n}.jpg,b/{n}.png,{s}",
        [ITEMS[0], ITEMS[1]._replace(split="trian"), *ITEMS[2:]],
    ),
)
case(
    "segmentation",
    "empty-list",
    refused("val_list.txt lists no images"),
    *PARALLEL,
    lists("{s}_list.txt", "{n}"),
    text("val_list.txt"),
)
case(
    "segmentation",
    "unlabelled-test-list",
    unsplit(MASKS),
    photos("images/{n}.jpg"),
    masks("masks/{n}.png", USED),
    text("train.txt", *map(str, range(1, 9))),
    text("test.txt", "9", "10"),
)
case(
    "segmentation",
    "train-ids",
    MASKS,
    photos("leftImg8bit/{s}/ulm/ulm_{n}_19_leftImg8bit.png"),
    masks("gtFine/{s}/ulm/ulm_{n}_19_gtFine_labelTrainIds.png"),
)
case(
    "segmentation",
    "scenes-called-objects",
    MASKS,
    photos("images/{s}/object_{n}/0.jpg"),
    masks("masks/{s}/object_{n}/0.png"),
)
case(
    "depth",
    "beside-labels",
    DEPTHS,
    photos("image/{s}/{n}.png", val="valid"),
    each("depth/{s}/{n}.png", lambda one: depth_units(1, 8, 1000), val="valid"),
    masks("label/{s}/{n}.png", val="valid"),
)
case(
    "detection",
    "classes-of-characters",
    BOXES | {"classes": ["#", ","]},
    photos("{s}/{n}.jpg"),
    yolo("{s}/{n}.txt"),
    text("classes.txt", "#", ","),
)
case(
    "detection",
    "test-list-and-val-folder",
    BOXES,
    photos("{s}/{n}.jpg"),
    voc("{s}/{n}.xml"),
    lists("{s}.txt", "{n}", val="other"),
)


def palettes_in_another_order(root):
    for scene in ITEMS:
        image = Image.fromarray(2 - scene.mask())
        image.putpalette(bytes(sum(COLOURS[2::-1], ())))
        image.save(made(root / f"masks/{scene.split}/{scene.number}.png"))


def indexed(root):
    for scene in ITEMS:
        save_palette(root / f"masks/{scene.split}/{scene.number}.png", scene.mask())


COLOUR_TABLE = text("classes.txt", "background 0 0 0", "cat 128 0 0", "dog 0 128 0")
case("segmentation", "palette-in-another-order", NAMED_MASKS, PARALLEL[0], palettes_in_another_order, COLOUR_TABLE)
case("segmentation", "palette-of-other-colours", NAMED_MASKS, PARALLEL[0], indexed, COLOUR_TABLE)

for name, image, target in [
    ("dotted-suffixes", "{s}/seq-{n}/frame-000000.color.png", "{s}/seq-{n}/frame-000000.depth.png"),
    ("joined-prefixes", "{s}/results/frame{n:06}.jpg", "{s}/results/depth{n:06}.png"),
    (
        "words-inside-names",
        "{s}/image/d_sync_image_{n}_image_02.png",
        "{s}/groundtruth_depth/d_sync_groundtruth_depth_{n}_image_02.png",
    ),
    (
        "two-trees",
        "raw/2011_09_26/drive_{n}_sync/image_02/data/0.png",
        "{s}/drive_{n}_sync/proj_depth/groundtruth/image_02/0.png",
    ),
    (
        "two-archives",
        "vk_rgb/{s}/S{n}/frames/rgb/Camera_0/rgb_0.jpg",
        "vk_depth/{s}/S{n}/frames/depth/Camera_0/depth_0.png",
    ),
    ("nanoseconds", "{s}/color/16000000{n:02}000000000.jpg", "{s}/depth/16000000{n:02}009000000.png"),
]:
    case("depth", name, DEPTHS, photos(image), millimetres(target))
FRAMES = photos("{s}/rgb/{n}.png")
case("depth", "float-tiff", DEPTHS, FRAMES, each("{s}/depth/{n}.tiff", metres))
case("depth", "pfm", DEPTHS, FRAMES, each("{s}/depth/{n}.pfm", metres))
case("depth", "whole-arrays", DEPTHS, FRAMES, millimetres("{s}/depth/{n}.npy"))
case(
    "depth",
    "two-cameras",
    DEPTHS | {"train": 10, "val": 6},
    *(
        step
        for side in ("left", "right")
        for step in (
            photos(f"{{s}}/image_{side}/{{n}}_{side}.png"),
            each(f"{{s}}/depth_{side}/{{n}}_{side}_depth.npy", metres),
        )
    ),
)
case(
    "depth",
    "beside-other-maps",
    DEPTHS,
    FRAMES,
    millimetres("{s}/depth/{n}.png"),
    *(heat(f"{{s}}/{other}/{{n}}.png") for other in ("confidence", "depth_vis", "depth_filled", "normals")),
)
case(
    "depth",
    "validity-arrays",
    DEPTHS,
    FRAMES,
    each("{s}/depth/{n}.npy", lambda one: np.where(depth(1, 8), depth(1, 8), 9.5)),
    each("{s}/depth/{n}_mask.npy", lambda one: depth(1, 8) > 0),
)
case(
    "depth",
    "arrays-in-millimetres",
    refused("data.depth_scale_float", DEPTHS, depth_scale_float=1000),
    FRAMES,
    each("{s}/depth/{n}.npy", lambda one: depth(1, 8) * 1000),
)
case("depth", "disparity", refused("no image .* has a depth map"), FRAMES, millimetres("{s}/disparity/{n}.png"))
case("depth", "hdf5", refused(r"\.h5 are not read"), each("{s}/{n}.h5", lambda scene: []))
case(
    "depth",
    "associations",
    DEPTHS,
    photos("a/{n}.png"),
    millimetres("b/{n}.png"),
    lists("{s}.txt", "{n}.5 a/{n}.png {n}.6 b/{n}.png"),
)
case(
    "depth",
    "training-list-and-folder",
    DEPTHS,
    FRAMES,
    millimetres("{s}/depth/{n}.png"),
    text("train.txt", *(f"train/rgb/{one.number}.png train/depth/{one.number}.png" for one in TRAIN)),
)

for name, visible, infrared, labels in [
    ("joined-words", "{s}/{s}img/{n}.jpg", "{s}/{s}imgr/{n}.jpg", "{s}/{s}label/{n}.xml"),
    ("suffixes", "{s}/{n}_co.png", "{s}/{n}_ir.png", "{s}/{n}.xml"),
    ("letters", "{s}/DJI_{n}_W.jpg", "{s}/DJI_{n}_T.jpg", "{s}/DJI_{n}_W.xml"),
    ("prefixes", "{s}/rgb_{n}.png", "{s}/thermal_{n}.png", "{s}/thermal_{n}.xml"),
    ("images-and-more", "images/{s}/{n}.jpg", "images_ir/{s}/{n}.jpg", "labels/{s}/{n}.xml"),
    ("by-time", "{s}/rgb/1600000000.{n}00.png", "{s}/lwir/1600000000.{n}01.png", "{s}/labels/1600000000.{n}00.xml"),
]:
    case("fusion", name, BOXES, photos(visible, USED), each(infrared, lambda one: one.heat(), USED), voc(labels, USED))
case(
    "fusion",
    "lists-in-meta",
    BOXES,
    photos("Vis/{n}.png"),
    heat("Ir/{n}.png"),
    voc("Annotation/{n}.xml"),
    lists("meta/{s}.txt", "{n}.png"),
)
case(
    "fusion",
    "temperatures",
    BOXES | {"infrared_spread": 250},
    photos("{s}/vi/{n}.png"),
    each("{s}/ir/{n}.tiff", lambda one: one.heat() / np.float32(9)),
    voc("{s}/{n}.xml"),
)
case(
    "fusion",
    "unknown-folders",
    refused("data.infrared_files", BOXES, image_files="cam0", infrared_files="cam1"),
    photos("{s}/cam0/{n}.png"),
    heat("{s}/cam1/{n}.png"),
    voc("{s}/{n}.xml"),
)

PARTS = {"train": (range(1, 6), [1, 2, 3]), "query": ([6, 7, 8], [1]), "gallery": ([6, 7, 8], [2, 3])}


def people(pattern, listed=None, line="", head=(), **names):
    """`{p}` is the part, or its name in `names`; `{i}` the identity, and `{c}` the camera."""

    def step(root):
        files = {}
        for part, (identities, cameras) in PARTS.items():
            for identity, camera, pixels in shots(identities, cameras):
                fields = {
                    "p": names.get(part, part),
                    "i": identity,
                    "c": camera,
                    "n": 97 * (3 * identity + camera) % 101,
                }
                save(root / pattern.format(**fields), pixels)
                if listed:
                    files.setdefault(listed.format(**fields), list(head)).append(line.format(**fields))
        for path, lines in files.items():
            write(root / path, lines)

    return step


def known_identities(root):
    for identity in range(1, 6):
        save(root / f"val/{identity}/0.jpg", portrait(identity, 9))


MARKET = {"train": "bounding_box_train", "gallery": "bounding_box_test"}
HELD_OUT = {"total": 24, "identities": 4}

case("reid", "nested-market", SEARCH, people("Market-v15/{p}/{i:04}_c{c}s1_01.jpg", **MARKET))
case("reid", "camera-third", SEARCH, people("{p}/{i:03}_1_c{c}_015833.png", gallery="test"))
case("reid", "tracklets", SEARCH, people("{p}/{i:04}/T{c}/{i:04}C{c}T0001F001.jpg", query="probe"))
case("reid", "no-cameras", SEARCH, people("{p}/{i}_{n}.jpg"))
case(
    "reid",
    "named-folders",
    SEARCH,
    people("{p}/person {i}/IMG_{c}.jpg", train="Train", query="Test/Query", gallery="Test/Gallery"),
)
case("reid", "camera-folders", SEARCH, people("{p}/{i}/cam{c}/0.jpg"))
case(
    "reid",
    "known-identities-do-not-validate",
    SEARCH,
    people("{p}/{i}/{c}.jpg", query="test_query", gallery="test_gallery"),
    known_identities,
)
case("reid", "train-and-val", SEARCH, people("{p}/{i}/{c}.jpg", query="val", gallery="val"))
case("reid", "one-folder", HELD_OUT, people("images/{i:04}_c{c}_{n}.jpg"))
case("reid", "names-of-people", HELD_OUT, people("cam_{c}/{i:03}_{n}.bmp"))
case("reid", "wrapped-folders", HELD_OUT, people("set/images/{i}/{c}.jpg"))
case("reid", "lists", SEARCH, people("images/x{n}.jpg", "{p}_list.txt", "images/x{n}.jpg {i} {c}"))
case(
    "reid",
    "lists-of-stems",
    SEARCH,
    people("image/{n:07}.jpg", "split/{p}_list.txt", "{n:07} {i}", query="test", gallery="test"),
)
case("reid", "lists-with-headers", SEARCH, people("img/x{n}.jpg", "{p}.csv", "{c},x{n}.jpg,{i}", ["camid,path,pid"]))
case(
    "reid",
    "table-of-splits",
    SEARCH,
    people(
        "img/x{n}.jpg",
        "list_eval_partition.txt",
        "img/x{n}.jpg  id_{i} {p}",
        ["24", "image_name item_id evaluation_status"],
    ),
)
case("reid", "one-table", HELD_OUT, people("train/x{n}.jpg", "train.csv", "x{n}.jpg,w_{i}", ["Image,Id"]))
case(
    "reid",
    "two-sets",
    refused("holds several sets"),
    *(people(f"{kind}/{{p}}/{{i:04}}_c{{c}}_1.png", **MARKET) for kind in ("detected", "labeled")),
)
case(
    "reid",
    "two-levels",
    refused("data.name_pattern", HELD_OUT, name_pattern=r"(?P<identity>\d+)/t"),
    people("{i}/t{c}/0.jpg"),
)
case("reid", "names-of-nothing", refused("data.name_pattern"), people("{p}/{n}.jpg"))
case("reid", "one-shot-for-each-camera", HELD_OUT, people("cam_{c}/person_{i:04}.png"))
case("reid", "frames-of-videos", refused("data.name_pattern"), people("video{i}_{n}.jpg"))
case(
    "reid",
    "lists-of-identities",
    SEARCH,
    people("cam{c}/{i:04}/1.jpg"),
    text("exp/train_id.txt", "1,2,3,4,5"),
    text("exp/test_id.txt", "6,7,8"),
)
case(
    "reid",
    "lists-of-folders",
    SEARCH,
    people("n{i}/{c}.jpg"),
    text("train.txt", *(f"n{i}" for i in range(1, 6))),
    text("val.txt", "n6", "n7", "n8"),
)
