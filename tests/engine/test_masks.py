"""Instance masks through the commands, with the other features."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from mmdet.apis import inference_detector, init_detector
from mmengine.runner import Runner

from mmdet_yolov10 import (
    ConfigError,
    DataError,
    WeightsError,
    YOLOv10Inferencer,
    compare,
    evaluate,
    export,
    load_dataset,
    resolve,
    train,
)
from mmdet_yolov10.weights import read_checkpoint
from tests.support.common import (
    NARROW_MODEL,
    assert_same_weights,
    build_quick_flags,
    load_onnx_graph,
    load_shipped_config,
    read_log,
    run_command,
    run_python,
    write_relabelled_copy,
)
from tests.support.masks import assert_same_masks, compute_mask_iou, decode_reference
from yolov10_runtime.media.drawing import save_image
from yolov10_runtime.media.images import read_image

NO_PLOTS = {"default_hooks.report.plots": False}


@pytest.fixture(scope="module")
def data(learned_masks):
    return learned_masks.work_dir.parent / "data"


@pytest.fixture(scope="module")
def paths(data):
    return sorted(map(str, (data / "val2017").iterdir()))[:8]


def predict(weights, inputs, **options):
    return list(YOLOv10Inferencer(weights, precision="fp32", **options).stream(inputs))


def remove_masks(data, directory, step=1):
    shutil.copytree(data, directory)
    for file in directory.glob("annotations/*.json"):
        content = json.loads(file.read_text())
        for entry in content["annotations"][::step]:
            entry["segmentation"] = []
        file.write_text(json.dumps(content))
    return directory


def fine_tune_masks(weights, data, work_dir, **flags):
    flags = dict(weights=weights, imgsz=96, batch_size=16) | flags
    return train(
        "yolov10_n_seg_finetune", **build_quick_flags(data, work_dir, NARROW_MODEL, **flags)
    )


def test_masks_are_learned_from_scratch_and_select_the_best_epoch(learned_masks):
    assert learned_masks.metrics["coco/segm_mAP"] > 0.65
    assert read_checkpoint(learned_masks.best).meta["best"]["metric"] == "coco/segm_mAP"
    assert "mask AP" in read_log(learned_masks.work_dir)
    assert "mask_AP" in (learned_masks.work_dir / "per_class.csv").read_text()


def test_scores_equal_coco_metric_and_reach_every_output(learned_masks, data, tmp_path):
    options = {"test_evaluator.outfile_prefix": str(tmp_path / "results")}
    flags = dict(work_dir=tmp_path, show_dir=tmp_path / "shown", cfg_options=options)
    metrics = evaluate(learned_masks.best, **flags)
    assert metrics["coco/segm_mAP"] == pytest.approx(
        learned_masks.metrics["coco/segm_mAP"], abs=2e-3
    )
    assert len(list((tmp_path / "shown").glob("*.jpg"))) == 32
    assert json.loads((tmp_path / "results.segm.json").read_text())[0]["segmentation"]["counts"]
    file = str(data / "annotations/instances_val2017.json")
    options = dict(
        test_evaluator=dict(_delete_=True, type="CocoMetric", ann_file=file, metric="segm")
    )
    flags = dict(work_dir=tmp_path / "coco", out=tmp_path / "out.pkl", cfg_options=options)
    builtin = evaluate(learned_masks.best, **flags)
    assert builtin["coco/segm_mAP"] == round(metrics["coco/segm_mAP"], 3)
    dumped = pickle.loads((tmp_path / "out.pkl").read_bytes())
    assert dumped[0]["pred_instances"]["masks"][0]["size"] == [64, 96]


def test_mmdet_inference_gives_dense_masks_in_the_original_pixels(learned_masks, paths):
    (config,) = learned_masks.work_dir.glob("*.py")
    model = init_detector(str(config), str(learned_masks.best), device="cpu")
    image = read_image(paths[0])[0].repeat(2, 0).repeat(2, 1)
    instances = inference_detector(model, image).pred_instances
    (expected,) = predict(learned_masks.best, image, backend="torch", padding="square")
    assert instances.masks.shape[1:] == (128, 192) and instances.masks.dtype == torch.bool
    assert compute_mask_iou(instances.masks[0].numpy(), expected.masks[0]) > 0.98


@pytest.mark.parametrize(
    "options",
    [
        dict(),
        dict(dynamic=True),
        dict(batch_size=3),
        dict(raw=True),
        dict(fp16=True),
        dict(end_to_end=True, dynamic=True),
        dict(nms=True),
        dict(end_to_end=True),
        dict(imgsz=[64, 96]),
        dict(format="openvino"),
        dict(format="openvino", fp16=True),
    ],
    ids=str,
)
def test_exports_agree_with_pytorch(learned_masks, paths, tmp_path, options):
    out = tmp_path / ("model.xml" if options.get("format") else "model.onnx")
    export(learned_masks.best, out=out, **options)
    padding = "rect" if "imgsz" in options else "square"
    flags = dict(padding=padding, nms=options.get("nms", False))
    expected = predict(learned_masks.best, paths, backend="torch", **flags)
    assert_same_masks(predict(out, paths, padding="square"), expected)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_cached_graphs_agree_with_pytorch(learned_masks, paths, backend):
    expected = predict(learned_masks.best, paths, backend="torch")
    assert_same_masks(predict(learned_masks.best, paths, backend=backend), expected)


def test_an_export_runs_without_torch_and_scores_the_same(learned_masks, data, paths, tmp_path):
    export(learned_masks.best, out=(out := tmp_path / "model.onnx"), end_to_end=True)
    code = f"""
        import sys
        from yolov10_runtime import YOLOv10Inferencer
        assert YOLOv10Inferencer({str(out)!r})({paths[0]!r})["predictions"][0]["masks"]
        assert "torch" not in sys.modules"""
    assert run_python(f"if True:{code}").returncode == 0
    image = read_image(paths[0])[0].repeat(3, 0).repeat(3, 1)
    boxes, *_, coefficients, prototypes, extent = load_onnx_graph(out)(
        image[None, ..., ::-1].copy()
    )
    assert prototypes.shape == (1, 16, 24, 24) and coefficients.shape == (1, len(boxes[0]), 80)
    np.testing.assert_allclose(extent, [[0, -48, 288, 240]], atol=1e-3)
    score = evaluate(out, data=data, work_dir=tmp_path)
    assert score["coco/segm_mAP"] == pytest.approx(learned_masks.metrics["coco/segm_mAP"], abs=0.01)


def test_int8_keeps_the_masks(learned_masks, data, tmp_path):
    export(
        learned_masks.best,
        out=(out := tmp_path / "model.xml"),
        format="openvino",
        int8=True,
        data=data,
    )
    score = evaluate(out, data=data, work_dir=tmp_path, cfg_options=NO_PLOTS)["coco/segm_mAP"]
    assert score > learned_masks.metrics["coco/segm_mAP"] - 0.05


def test_interfaces_without_masks_are_refused(learned_masks, tmp_path, capfd):
    with pytest.raises(ConfigError, match="no tensors for masks"):
        export(learned_masks.best, out=tmp_path / "model.onnx", layout="official")
    with pytest.raises(ConfigError, match="--tta cannot merge masks"):
        evaluate(learned_masks.best, tta=True, work_dir=tmp_path)
    assert run_command("convert", learned_masks.best, tmp_path / "a.pt", "--to", "official")
    assert "predict masks" in capfd.readouterr().err


def test_masks_cross_the_seams_of_tiles(learned_masks, paths, tmp_path):
    """A fixed-size export has to cut the image into tiles, which PyTorch runs in one pass."""
    images = [read_image(path)[0] for path in paths]
    save_image(path := tmp_path / "large.png", np.vstack([np.hstack(images[i::2]) for i in (0, 1)]))
    export(learned_masks.best, out=(out := tmp_path / "model.onnx"), tile=96)
    (tiled,), (whole,) = predict(out, path), predict(learned_masks.best, path, tile=96)
    assert len(whole.labels) > 15
    assert compute_mask_iou(tiled.masks.to_array().any(0), whole.masks.to_array().any(0)) > 0.8


def test_an_end_to_end_graph_scales_masks_by_its_tile(learned_masks, paths, tmp_path):
    export(learned_masks.best, out=(out := tmp_path / "model.onnx"), end_to_end=True, tile=192)
    images = [read_image(path)[0].repeat(2, 0).repeat(2, 1) for path in paths]
    expected = predict(learned_masks.best, images, backend="torch", tile=192)
    assert_same_masks(predict(out, images), expected)


def test_tiles_train_and_score_masks(learned_masks, data, tmp_path):
    run = fine_tune_masks(learned_masks.best, data, tmp_path, epochs=1, imgsz=64, tile=64)
    assert run.metrics["coco/segm_mAP"] > 0.5


def test_tracks_keep_their_masks(learned_masks, paths):
    pytest.importorskip("trackers")
    inferencer = YOLOv10Inferencer(learned_masks.best, "torch")
    *_, tracked = inferencer.stream([read_image(paths[0])[0]] * 4, track=True)
    assert (tracked.track_ids > 0).any() and len(tracked.masks) == len(tracked.bboxes)
    for box, (pixels, left, top) in zip(tracked.bboxes, tracked.masks.iter_crops()):
        assert [left, top] == pytest.approx(box[:2].clip(0), abs=0.51) and pixels.any()


@pytest.mark.parametrize("label_format", ["coco", "yolo", "cvat", "label-studio"])
def test_saved_labels_hold_the_masks(learned_masks, paths, tmp_path, label_format):
    flags = ["--out-dir", tmp_path, "--save-dataset", label_format, "--save-txt", "--backend=torch"]
    assert run_command("predict", learned_masks.best, *paths[:3], *flags) == 0
    results = [json.loads(file.read_text()) for file in sorted(tmp_path.glob("preds/*.json"))]
    expected = [decode_reference(rle, ()) for result in results for rle in result["masks"]]
    if label_format == "label-studio":
        tasks = json.loads((tmp_path / "dataset/tasks.json").read_text())
        regions = [region["value"] for task in tasks for region in task["predictions"][0]["result"]]
        objects = [[np.multiply(region["points"], (0.96, 0.64))] for region in regions]
        assert "<PolygonLabels" in (tmp_path / "dataset/label_config.xml").read_text()
    else:
        dataset = load_dataset(
            tmp_path / "dataset", "all", [dict(type="YOLOv10LoadImage", with_mask=True)]
        )
        infos = map(dataset.get_data_info, range(len(dataset)))
        objects = [instance["mask"] for info in infos for instance in info["instances"]]
    lines = [line for file in sorted(tmp_path.glob("yolo/*.txt")) for line in file.open()]
    rows = [[np.reshape(np.float64(line.split()[1:]), (-1, 2)) * (96, 64)] for line in lines]
    for segmentations in (objects, rows):
        masks = [decode_reference(polygons, (64, 96)) for polygons in segmentations]
        assert len(masks) == len(expected) > 3
        assert min(map(compute_mask_iou, masks, expected)) > 0.9


def test_fine_tuning_adds_masks_to_box_weights_and_resumes(learned, data, tmp_path):
    mixed = remove_masks(data, tmp_path / "mixed", step=3)
    run = fine_tune_masks(learned.best, mixed, tmp_path / "run", epochs=4)
    assert run.metrics["coco/segm_mAP"] > 0.5
    assert "have no mask. Their boxes are still used" in read_log(run.work_dir)
    flags = dict(resume=run.work_dir / "epoch_3.pth", work_dir=tmp_path / "resumed")
    assert_same_weights(train("yolov10_n_seg_finetune", **flags).last, run.last)


def test_a_trained_mask_branch_continues_at_the_base_rate(learned, learned_masks, data, tmp_path):
    changes = []
    for index, weights in enumerate((learned.best, learned_masks.best)):
        flags = dict(weights=weights, imgsz=96, batch_size=16, epochs=1)
        run = fine_tune_masks(data=data, work_dir=tmp_path / str(index), **flags)
        name = "bbox_head.mask_branch.groups.0.layers.0.weight"  # a LayerNorm, which starts at 1
        initial = read_checkpoint(weights).state_dict.get(name, 1)
        changes.append((read_checkpoint(run.last).state_dict[name] - initial).abs().max())
    assert changes[1] < 8 * 2e-4 < changes[0] / 5  # Adam moves by at most its rate in each step
    assert "cls_towers and mask_branch 0.005" in read_log(run.work_dir)


def test_box_data_is_refused_for_training_and_scores_only_boxes(learned_masks, data, tmp_path):
    boxes = remove_masks(data, tmp_path / "boxes")
    with pytest.raises(DataError, match=r"boxes/annotations/\S+ has no masks"):
        fine_tune_masks(learned_masks.best, [data, boxes], tmp_path / "run")
    metrics = evaluate(learned_masks.best, data=boxes, work_dir=tmp_path, cfg_options=NO_PLOTS)
    assert metrics["coco/bbox_mAP"] > 0.6 and "coco/segm_mAP" not in metrics


def test_kept_classes_keep_their_masks(learned, learned_masks, data, paths, tmp_path):
    added = write_relabelled_copy(data, tmp_path / "added", dict(disc="coin"))
    run = fine_tune_masks(learned_masks.best, added, tmp_path / "run", keep_classes=True, epochs=4)
    assert run.metrics["coco/segm_mAP"] > 0.5
    expected = predict(learned_masks.best, paths, backend="torch")
    assert_same_masks(predict(run.best, paths, classes=[0, 1, 2]), expected, min_iou=0.995)
    with pytest.raises(WeightsError, match="cannot give masks"):
        fine_tune_masks(learned.best, added, tmp_path / "boxes", keep_classes=True)


@pytest.mark.parametrize(
    "name",
    ["rtmdet/rtmdet-ins_tiny_8xb32-300e_coco.py", "mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py"],
)
def test_mmdet_mask_models_train_with_data(name, shapes, tmp_path):
    (config := tmp_path / "model.py").write_text(f"_base_ = 'mmdet::{name}'\n")
    options = {"model.backbone.init_cfg": None, "train_dataloader.num_workers": 0}
    options |= {"default_hooks.report.type": "YOLOv10ReportHook"}
    options |= {"val_dataloader.num_workers": 0, "train_cfg.val_interval": 1}
    flags = build_quick_flags(
        remove_masks(shapes, tmp_path / "data", 5), tmp_path, options, epochs=1
    )
    assert resolve(config, "train", **flags).train_dataloader.dataset.ignore_box_only
    train(config, **flags)
    assert "mask AP" in read_log(tmp_path) and "They are ignored" in read_log(tmp_path)


def test_comparing_uses_the_boxes(learned, learned_masks, data, tmp_path):
    comparison = compare(learned.best, learned_masks.best, data=data, work_dir=tmp_path)
    assert comparison.overall.b == pytest.approx(learned_masks.metrics["coco/bbox_mAP"], abs=2e-3)


def test_the_shipped_config_trains_under_a_builtin_runner(shapes, tmp_path):
    cfg = load_shipped_config("yolov10_n_seg_coco", **NARROW_MODEL, **NO_PLOTS)
    cfg.merge_from_dict({"model.bbox_head.num_classes": 3, "train_cfg.max_epochs": 1})
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.update(batch_size=4, num_workers=0)
        loader.dataset.data_root = str(shapes)
        loader.dataset.pipeline[1].imgsz = 64
    cfg.work_dir = str(tmp_path)
    Runner.from_cfg(cfg).train()
    assert read_checkpoint(tmp_path / "best.pth").meta["best"]["metric"] == "coco/segm_mAP"
