import base64
import json

import cv2
import numpy as np
import pytest
from mmdet.registry import DATASETS
from mmdet.structures.mask import BitmapMasks, PolygonMasks

from mmdet_yolov10 import DataError, load_dataset
from mmdet_yolov10.datasets import YOLOv10Dataset
from mmdet_yolov10.datasets.transforms.order import prepare_pipeline
from mmdet_yolov10.models.head.mask_loss import build_mask_targets
from tests.support.masks import (
    compute_mask_iou,
    decode_reference,
    encode_reference,
    get_bounds,
    write_coloured_objects,
)
from yolov10_runtime.media.drawing import save_image

LOAD = dict(type="YOLOv10LoadImage", imgsz=256, with_mask=True)
READ = dict(type="LoadImageFromFile")
BITMAPS = dict(type="LoadAnnotations", with_mask=True)
POLYGONS = dict(BITMAPS, poly2mask=False)
MOSAIC = dict(type="YOLOv10Mosaic", imgsz=256)
LETTERBOX = dict(type="YOLOv10Letterbox", imgsz=256)
FLIP = dict(type="RandomFlip", prob=0.7, direction=["horizontal", "vertical"])
PIPELINES = dict(
    mosaic=[LOAD, MOSAIC],
    closed_mosaic=[LOAD, dict(MOSAIC, mosaic=0)],
    copy_paste=[LOAD, dict(MOSAIC, copy_paste=1)],
    tiles=[dict(LOAD, tile=256)],
    tiles_and_mosaic=[dict(LOAD, tile=256, whole_image_pass=True), MOSAIC],
    letterbox=[LOAD, dict(LETTERBOX, imgsz=320)],
    flip_before=[LOAD, FLIP, MOSAIC],
    flip_after=[LOAD, MOSAIC, FLIP],
    builtin_bitmaps=[READ, BITMAPS, FLIP, MOSAIC],
    builtin_polygons=[READ, POLYGONS, FLIP, LETTERBOX],
    bitmaps_after_the_loader=[dict(LOAD, with_mask=False), BITMAPS, FLIP, LETTERBOX],
    polygons_after_the_mosaic=[dict(LOAD, with_mask=False), MOSAIC, POLYGONS],
    only_builtin=[READ, BITMAPS, dict(type="Resize", scale=(256, 256), keep_ratio=True), FLIP],
)


def assert_masks_on_objects(sample):
    """Away from outlines, each class's masks are the pixels of its colour, and none overlap."""
    image, instances = (
        sample["inputs"].permute(1, 2, 0).numpy(),
        sample["data_samples"].gt_instances,
    )
    masks, kernel = instances.masks.to_ndarray().astype(np.uint8), np.ones((3, 3))
    assert masks.shape[1:] == image.shape[:2]
    cores = np.array([cv2.erode(mask, kernel, borderValue=0) for mask in masks])
    assert cores.sum(0).max(initial=0) <= 1
    for core, label in zip(cores, instances.labels):
        assert (image[core > 0][:, label] > 127).all()
    return np.count_nonzero(image > 127), masks.any(0).sum()


@pytest.mark.parametrize("dataset_type", ["YOLOv10Dataset", "CocoDataset"])
@pytest.mark.parametrize("name", PIPELINES)
def test_masks_stay_on_their_objects(tmp_path, name, dataset_type):
    if name == "builtin_polygons" and dataset_type == "CocoDataset":
        pytest.skip("MMDetection cannot load an RLE as polygons")
    file = write_coloured_objects(tmp_path, seed=len(name))
    cfg = dict(type=dataset_type, ann_file=str(file), data_prefix=dict(img=str(tmp_path)))
    pipeline = [*PIPELINES[name], dict(type="YOLOv10PackInputs")]
    metainfo = dict(classes=("triangle", "ring", "pair"))
    dataset = DATASETS.build(dict(cfg, pipeline=pipeline, metainfo=metainfo))
    prepare_pipeline(dataset)
    np.random.seed(0)
    samples = [dataset[index % len(dataset)] for index in range(16)]
    coloured_count, masked_count = np.sum(list(map(assert_masks_on_objects, samples)), 0)
    assert masked_count / coloured_count == pytest.approx(1, abs=0.03)
    expected_type = BitmapMasks if BITMAPS in pipeline else PolygonMasks
    assert type(samples[0]["data_samples"].gt_instances.masks) is expected_type


def test_mixup_keeps_each_mask_with_its_box(tmp_path):
    pipeline = [LOAD, dict(MOSAIC, mixup=1), dict(type="YOLOv10PackInputs")]
    dataset = YOLOv10Dataset(ann_file=str(write_coloured_objects(tmp_path, 0)), pipeline=pipeline)
    np.random.seed(0)
    for index in range(4):
        instances = dataset[index]["data_samples"].gt_instances
        low, high = instances.masks.get_bboxes("hbox").tensor.split(2, 1)
        assert (low > instances.bboxes[:, :2] - 2).all() and (
            high < instances.bboxes[:, 2:] + 2
        ).all()
        assert len(instances) and (high > low).all()


@pytest.mark.parametrize("loader", [[LOAD], [READ, BITMAPS]])
def test_targets_sample_each_mask_in_its_box(tmp_path, loader):
    file = write_coloured_objects(tmp_path, seed=0)
    pipeline = [*loader, MOSAIC, dict(type="YOLOv10PackInputs")]
    np.random.seed(0)
    sample = YOLOv10Dataset(ann_file=str(file), pipeline=pipeline)[0]
    instances, image = sample["data_samples"].gt_instances, sample["inputs"].numpy()
    targets = build_mask_targets([instances], instances.bboxes, 20).numpy()
    agreements = []
    for target, box, label in zip(targets, instances.bboxes.numpy(), instances.labels, strict=True):
        x, y = (box[:2] + (np.arange(20)[:, None] + 0.5) / 20 * (box[2:] - box[:2])).astype(int).T
        agreements.append(((image[label, y[:, None], x] > 127) == target).mean())
    assert np.mean(agreements) > 0.95


RING = np.zeros((60, 80), bool)
RING[10:40, 20:60] = True
RING[20:30, 30:40] = False
SQUARE = np.zeros((60, 80), bool)
SQUARE[45:55, 5:15] = True
OUTLINE, HOLE = [[20, 10], [60, 10], [60, 40], [20, 40]], [[30, 20], [40, 20], [40, 30], [30, 30]]
PART = [[5, 45], [15, 45], [15, 55], [5, 55]]


def count_runs(pixels):
    return np.diff(np.flatnonzero(np.diff(pixels, prepend=0, append=2)), prepend=0).tolist()


def write_coco(directory, *segmentations, **fields):
    rows = [
        dict(id=index, image_id=1, category_id=1, bbox=[5, 10 + index, 55, 45], segmentation=item)
        for index, item in enumerate(segmentations)
    ]
    images = [dict(id=1, file_name="a.png", height=60, width=80)]
    content = dict(images=images, categories=[dict(id=1, name="part")])
    content["annotations"] = [row | fields for row in rows]
    (directory / "instances.json").write_text(json.dumps(content))


def write_cvat(directory, shapes):
    text = f'<annotations><image name="a.png" width="80" height="60">{shapes}</image></annotations>'
    (directory / "annotations.xml").write_text(text)


def write_labelme(directory, *shapes):
    shapes = [dict(label="part", group_id=1) | shape for shape in shapes]
    content = dict(shapes=shapes, imagePath="a.png", imageHeight=60, imageWidth=80)
    (directory / "a.json").write_text(json.dumps(content))


def write_yolo(directory, points):
    (directory / "a.txt").write_text(f"0 {' '.join(map(str, np.divide(points, (80, 60)).flat))}\n")
    (directory / "classes.txt").write_text("part\n")


PNG = base64.b64encode(cv2.imencode(".png", RING[10:40, 20:60].astype(np.uint8))[1]).decode()
CVAT_RUNS = ", ".join(map(str, count_runs(RING[10:40, 20:60].ravel())))
CVAT_MASK = '<mask label="part" group_id="1" left="20" top="10" width="40" height="30" rle="{}"/>'
CVAT_PART = '<polygon label="part" group_id="1" points="5,45;15,45;15,55;5,55"/>'
BRIDGED = [*OUTLINE, OUTLINE[0], *HOLE, HOLE[0], OUTLINE[0], *PART, PART[0]]
WRITERS = dict(
    coco_rle=lambda d: write_coco(d, encode_reference(RING | SQUARE)),
    coco_rle_without_box=lambda d: write_coco(d, encode_reference(RING | SQUARE), bbox=[]),
    coco_runs=lambda d: write_coco(
        d, dict(size=[60, 80], counts=count_runs((RING | SQUARE).T.ravel()))
    ),
    coco_runs_as_floats=lambda d: write_coco(
        d, dict(size=["60", 80.0], counts=list(map(float, count_runs((RING | SQUARE).T.ravel()))))
    ),
    coco_polygons=lambda d: write_coco(d, [np.ravel(p).tolist() for p in (BRIDGED[:10], PART)]),
    cvat=lambda d: write_cvat(d, CVAT_MASK.format(CVAT_RUNS) + CVAT_PART),
    labelme_mask=lambda d: write_labelme(
        d, dict(shape_type="mask", points=[[20, 10], [59, 39]], mask=PNG), dict(points=PART)
    ),
    labelme_hole=lambda d: write_labelme(
        d, dict(points=OUTLINE), dict(points=PART), dict(points=HOLE, label="_background_")
    ),
    yolo=lambda d: write_yolo(d, BRIDGED),
)


def load_masks(directory):
    save_image(directory / "a.png", np.zeros((60, 80, 3), np.uint8))
    return load_dataset(directory, "all", [READ, BITMAPS])[0]


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_an_object_with_parts_and_a_hole(tmp_path, name):
    WRITERS[name](tmp_path)
    for _ in range(2):  # then from the cache
        sample = load_masks(tmp_path)
        np.testing.assert_array_equal(sample["gt_masks"].masks, [RING | SQUARE])
    left, top, width, height = get_bounds(RING | SQUARE)
    expected = [left, top, left + width, top + height]
    assert sample["gt_bboxes"].tensor[0].tolist() == pytest.approx(expected, abs=1)


def test_ellipses_and_circles_are_masks(tmp_path):
    (tmp_path / "cvat").mkdir()
    write_cvat(
        tmp_path / "cvat", '<ellipse label="a" cx="40" cy="30" rx="25" ry="9" rotation="30"/>'
    )
    expected = cv2.ellipse(np.zeros((600, 800)), (400, 300), (250, 90), 30, 0, 360, 1, -1)
    actual = load_masks(tmp_path / "cvat")["gt_masks"].masks[0] > 0
    assert compute_mask_iou(actual, expected[5::10, 5::10] > 0) > 0.96
    (tmp_path / "labelme").mkdir()
    write_labelme(tmp_path / "labelme", dict(shape_type="circle", points=[[40, 30], [40, 50]]))
    assert load_masks(tmp_path / "labelme")["gt_masks"].areas == pytest.approx(400 * np.pi, 0.01)


@pytest.mark.parametrize(
    "invalid",
    [
        [],
        dict(size=[30, 40], counts=[1200]),
        dict(size=[60, 80], counts="not an RLE"),
        dict(size=[60, 80], counts=[4000, 4000]),
        dict(size=[60, 80], counts=[10, 10]),
        dict(size=[60, 80], counts=[-1, 4801]),
        dict(counts=None),
    ],
)
def test_an_object_without_a_valid_mask_keeps_its_box(tmp_path, invalid, capfd):
    write_coco(tmp_path, encode_reference(RING), invalid)
    sample = load_masks(tmp_path)
    assert sample["gt_masks"].areas.tolist() == [RING.sum(), 0]
    assert sample["gt_ignore_flags"].tolist() == [False, False]


def test_data_without_masks_is_refused_by_name(tmp_path):
    write_coco(tmp_path, [], [np.ravel(OUTLINE).tolist()])
    with pytest.raises(DataError, match=r"instances\.json has no masks"):
        load_masks(tmp_path)
    (tmp_path / "instances.json").unlink()
    write_cvat(tmp_path, CVAT_MASK.format("1, 2"))
    with pytest.raises(DataError, match="runs do not fill its 40x30 box"):
        load_masks(tmp_path)


def test_real_polygons_and_crowd_masks_equal_pycocotools(assets):
    from pycocotools.coco import COCO

    file = assets / "data/coco/annotations/instances_val2017.json"
    dataset = YOLOv10Dataset(ann_file=str(file), test_mode=True, with_mask=True)
    coco = COCO(file)
    for info in map(dataset.get_data_info, range(len(dataset))):
        shape = (info["height"], info["width"])
        for instance, entry in zip(info["instances"], coco.imgToAnns[info["img_id"]], strict=True):
            assert (decode_reference(instance["mask"], shape) == coco.annToMask(entry)).all()
