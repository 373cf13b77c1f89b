"""In any order of plugin and builtin transforms, each box covers the pixels of its object."""

import json

import cv2
import numpy as np
import pytest
from mmdet.registry import DATASETS
from mmengine.dataset import Compose

from mmdet_yolov10 import load_dataset, resolve
from mmdet_yolov10.datasets.audit.targets import audit_targets
from mmdet_yolov10.datasets.transforms.order import prepare_pipeline
from tests.support.common import build_runner
from yolov10_runtime.errors import ConfigError

CLASSES = ("blue", "green", "red")  # an object of label n is saturated in BGR channel n
LOAD, ANNOTATIONS = dict(type="YOLOv10LoadImage", imgsz=96), dict(type="LoadAnnotations")
LOAD_FILE, FLIP = dict(type="LoadImageFromFile"), dict(type="RandomFlip", prob=1.0)
MOSAIC = dict(type="YOLOv10Mosaic", imgsz=96, scale=0.2)
LETTERBOX, PACK = dict(type="YOLOv10Letterbox", imgsz=128), dict(type="YOLOv10PackInputs")
LOADERS = [
    LOAD_FILE,
    LOAD,
    dict(LOAD, cache_mb=10),
    dict(LOAD, tile=192),
    dict(LOAD, tile=128, whole_image_pass=True, cache_mb=10),
]
TRANSFORMS = [
    ANNOTATIONS,
    dict(ANNOTATIONS),
    MOSAIC,
    dict(MOSAIC, imgsz=128, copy_paste=0.5),
    LETTERBOX,
    dict(LETTERBOX, imgsz=96, padding="rect"),
    FLIP,
    dict(FLIP, direction="vertical"),
    dict(type="Resize", scale=(150, 110), keep_ratio=False),
    dict(type="RandomCrop", crop_size=(0.8, 0.8), crop_type="relative", allow_negative_crop=True),
    dict(type="Pad", size_divisor=64),
    dict(type="RandomChoice", transforms=[[FLIP], [dict(type="Resize", scale=(120, 120))]]),
    dict(type="CutOut", n_holes=1, cutout_shape=(1, 1)),  # writes into `img`
]


@pytest.fixture(scope="module")
def rectangles(tmp_path_factory):
    """A COCO dataset of images larger than imgsz, with one rectangle in three of four quadrants."""
    root, generator = tmp_path_factory.mktemp("rectangles"), np.random.default_rng(0)
    images, annotations = [], []
    for image_id in range(4):
        height, width = generator.integers(240, 400, 2).tolist()
        image = np.zeros((height, width, 3), np.uint8)
        for label, quadrant in enumerate(generator.permutation(4)[:3].tolist()):
            x, y = generator.integers(5, 30, 2).tolist()
            x, y = x + quadrant % 2 * width // 2, y + quadrant // 2 * height // 2
            w, h = generator.integers(55, 85, 2).tolist()
            image[y : y + h, x : x + w, label] = 255
            annotations.append(
                dict(
                    id=len(annotations),
                    image_id=image_id,
                    category_id=label,
                    bbox=[x, y, w, h],
                    area=w * h,
                    segmentation=[[x, y, x + w, y, x + w, y + h, x, y + h]],
                )
            )
        cv2.imwrite(str(root / f"{image_id}.png"), image)
        images.append(dict(id=image_id, file_name=f"{image_id}.png", height=height, width=width))
    categories = [dict(id=label, name=name) for label, name in enumerate(CLASSES)]
    content = dict(images=images, annotations=annotations, categories=categories)
    (root / "labels.json").write_text(json.dumps(content))
    return root


def build_dataset(root, pipeline, dataset_type="YOLOv10Dataset", **options):
    files = dict(data_root=str(root), ann_file="labels.json", data_prefix=dict(img="."))
    metainfo = dict(classes=CLASSES)
    return DATASETS.build(
        dict(files, type=dataset_type, metainfo=metainfo, pipeline=pipeline, **options)
    )


def assert_boxes_cover_objects(samples):
    covered_count = object_count = same_class_count = interior_count = 0
    for sample in samples:
        pixels = sample["inputs"].permute(1, 2, 0).numpy().astype(int)
        is_object = 2 * pixels - pixels.sum(2, keepdims=True) > 128  # per label; never on grey
        is_covered, instances = np.zeros_like(is_object), sample["data_samples"].gt_instances
        boxes = getattr(instances.bboxes, "tensor", instances.bboxes).numpy()
        assert (boxes > -0.01).all() and (boxes < np.add(pixels.shape[1::-1] * 2, 0.01)).all()
        for (x1, y1, x2, y2), label in zip(boxes.round().astype(int), instances.labels.tolist()):
            interior = is_object[y1 + 2 : max(y2 - 2, 0), x1 + 2 : max(x2 - 2, 0)]
            is_background = ~interior.any(2)  # only CutOut's pixel, and a pasted object's edge
            assert is_background.sum() <= sum(is_background.shape)
            same_class_count += interior[..., label].sum()
            interior_count += is_background.size
            is_covered[max(y1 - 1, 0) : y2 + 1, max(x1 - 1, 0) : x2 + 1, label] = True
        covered_count += (is_covered & is_object).sum()
        object_count += is_object.sum()
    assert same_class_count > 0.9 * interior_count  # pasted objects hide parts of others
    assert covered_count > 0.8 * object_count > 0  # crops leave small fragments unlabelled


@pytest.mark.parametrize("seed", range(100))
def test_random_pipelines_keep_boxes_on_objects(seed, rectangles):
    generator = np.random.default_rng(seed)
    np.random.seed(seed)
    transform_indices = generator.permutation(len(TRANSFORMS))[: generator.integers(1, 6)]
    pipeline = [LOADERS[seed % len(LOADERS)], *(TRANSFORMS[index] for index in transform_indices)]
    has_plugin_transform = any("YOLOv10" in transform["type"] for transform in pipeline)
    pipeline.append(dict(type="PackDetInputs") if has_plugin_transform and seed % 3 else PACK)
    if generator.random() < 0.2:
        pipeline.insert(0, ANNOTATIONS)
    dataset = build_dataset(rectangles, pipeline, ("YOLOv10Dataset", "CocoDataset")[seed % 2])
    if seed % 2:
        prepare_pipeline(dataset)  # as YOLOv10SetupHook does
    assert_boxes_cover_objects(dataset[index % len(dataset)] for index in range(12))


@pytest.mark.parametrize(
    "transforms",
    [
        [],
        [FLIP, MOSAIC],
        [ANNOTATIONS, FLIP, MOSAIC],
        [ANNOTATIONS, LETTERBOX],
        [LETTERBOX, ANNOTATIONS],
        [MOSAIC, ANNOTATIONS],
        [dict(type="Normalize", mean=[0] * 3, std=[1] * 3, to_rgb=False), MOSAIC],  # gives floats
    ],
)
def test_transforms_keep_the_contract_without_preparation(transforms, rectangles):
    np.random.seed(0)
    dataset = build_dataset(rectangles, [LOAD, *transforms, PACK], "CocoDataset")
    assert_boxes_cover_objects(dataset[index % 4] for index in range(12))


def test_unprepared_flip_without_boxes_names_the_order(rectangles):
    dataset = build_dataset(rectangles, [LOAD_FILE, FLIP, MOSAIC], "CocoDataset")
    with pytest.raises(ConfigError, match=r"before YOLOv10Mosaic.*Put LoadAnnotations"):
        dataset[0]


@pytest.mark.parametrize("transform", [LOAD, LETTERBOX, MOSAIC, PACK])
def test_semantic_maps_are_rejected_by_name(transform, rectangles):
    sample = build_dataset(rectangles, [LOAD_FILE])[0]
    with pytest.raises(ConfigError, match="with_seg=True"):
        Compose([transform])(dict(sample, gt_seg_map=sample["img"][..., 0]))


@pytest.mark.parametrize("loader", [LOAD_FILE, LOAD])
def test_evaluation_keeps_ground_truth_in_original_pixels(loader, rectangles):
    dataset = build_dataset(rectangles, [loader, LETTERBOX, ANNOTATIONS, PACK], test_mode=True)
    sample, info = dataset[0]["data_samples"], dataset.get_data_info(0)
    assert sample.instances == info["instances"]
    assert sample.letterbox[0] == pytest.approx(128 / max(info["height"], info["width"]), rel=0.01)


def test_test_pipelines_keep_the_mapping_to_the_original(shapes):
    def resolve_pipeline(pipeline):
        options = {"val_dataloader.dataset.pipeline": pipeline}
        cfg = resolve("yolov10_n_coco", "train", options, data=shapes)
        return cfg.val_dataloader.dataset.pipeline

    assert resolve_pipeline([LOAD, dict(type="PackDetInputs")])[-1].type == "YOLOv10PackInputs"
    with pytest.raises(ConfigError, match="Resize cannot follow YOLOv10LoadImage"):
        resolve_pipeline([LOAD, dict(type="Resize", scale=(64, 64)), PACK])


def test_ignored_boxes_are_packed_separately(shapes):
    results = load_dataset(shapes, "train").get_data_info(0)
    results["instances"].append(dict(bbox=[0, 0, 48, 32], bbox_label=0, ignore_flag=1))
    sample = Compose([dict(LOAD, imgsz=192), PACK])(results)["data_samples"]
    assert sample.ignored_instances.bboxes.tolist() == [[0, 0, 96, 64]]
    assert len(sample.gt_instances) == len(sample.instances) - 1


@pytest.mark.parametrize("loader", LOADERS)
def test_builtin_mosaic_accepts_plugin_samples(loader, rectangles):
    np.random.seed(0)
    inner = build_dataset(rectangles, [loader, ANNOTATIONS])
    pipeline = [dict(type="Mosaic", img_scale=(96, 96)), FLIP, LETTERBOX, PACK]
    dataset = DATASETS.build(dict(type="MultiImageMixDataset", dataset=inner, pipeline=pipeline))
    prepare_pipeline(dataset)
    assert_boxes_cover_objects(dataset[index] for index in range(4))
    assert len(audit_targets(dataset).target_counts) == 3


def test_a_switched_pipeline_is_prepared_too(rectangles, tmp_path):
    switch = dict(
        type="PipelineSwitchHook",
        switch_epoch=1,
        switch_pipeline=[LOAD_FILE, FLIP, LETTERBOX, ANNOTATIONS, PACK],
    )

    def check_batch(runner, batch):
        if runner.epoch == 1:
            pairs = zip(batch["inputs"], batch["data_samples"])
            samples.extend(dict(inputs=image, data_samples=sample) for image, sample in pairs)

    samples = []
    options = dict(custom_hooks=[switch])
    build_runner(rectangles / "labels.json", tmp_path, options=options, hook=check_batch).train()
    assert_boxes_cover_objects(samples)


def test_changing_the_instances_view_is_an_error(shapes):
    def edit_in_place(results):
        results["instances"][0]["bbox_label"] = 0
        return results

    def replace_list(results):
        return dict(results, instances=results["instances"][:1])

    for transform in (edit_in_place, replace_list):
        pipeline = [dict(type="YOLOv10LoadImage"), transform, dict(type="YOLOv10Mosaic")]
        with pytest.raises(ConfigError, match="read-only view"):
            load_dataset(shapes, "train", pipeline)[0]
