"""Times prediction against Ultralytics, from an image in memory or from files to boxes.

    python benchmarks/prediction.py --data path/to/coco --weights-dir path/to/weights

A scale without yolov10<scale>.pt in --weights-dir runs on seeded weights, and gets no AP.
"""

import argparse
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
from harness import (
    THREADS,
    WorkerProcess,
    import_ultralytics,
    print_header,
    print_row,
    run_in_new_process,
    time_in_turns,
    validate_thread_count,
)
from materials import prepare_weights, repeat_coco

# The plugin's export variant and options, then Ultralytics' variant. None is the .pt file itself.
IN_MEMORY = {
    "default": (None, {}, None),
    "openvino": ("openvino", {}, "openvino"),
    "int8": ("int8", {}, "int8"),
    "same-torch": (None, dict(backend="torch"), None),
    "same-onnxruntime": (None, dict(backend="onnxruntime", padding="square"), "onnx"),
    "same-openvino": ("openvino", dict(padding="square"), "openvino"),
    "portable-onnx": ("onnx", {}, "onnx"),
}
FROM_FILES = ("directory", "12-megapixel", "video")


def export_with_plugin(weights: Path, variant: str, data: Path, is_trained: bool) -> Path:
    from mmdet_yolov10 import export
    from mmdet_yolov10.deploy import quantization

    if not is_trained:  # random weights would fail INT8's accuracy check
        patch.object(quantization, "_MIN_RECALL", 0).start()
    out = weights.with_name(f"plugin_{weights.stem}_{variant}" + ".onnx" * (variant == "onnx"))
    options = dict(int8=True, data=str(data)) if variant == "int8" else {}
    return export(weights, format="onnx" if variant == "onnx" else "openvino", out=out, **options)


def export_with_ultralytics(weights: Path, variant: str, data: Path, is_trained: bool) -> Path:
    options = dict(quantize=8, data=str(data), split="train") if variant == "int8" else {}
    options["format"] = "onnx" if variant == "onnx" else "openvino"
    return Path(import_ultralytics().YOLO(weights).export(nms=False, **options))


def _build_job(predict_image: Callable, predict_source: Callable, images: list[str]) -> Callable:
    """Returns a job that predicts `source` or else `images`. It returns results only `for_ap`."""
    arrays = [cv2.imread(path) for path in images]

    def run(source: str | None = None, for_ap: bool = False) -> list | None:
        if for_ap:
            paths = sorted(map(str, Path(source).iterdir()))
            return [predict_image(cv2.imread(path), True) for path in paths]
        for _ in predict_source(source) if source else (predict_image(a, False) for a in arrays):
            pass
        return None

    return run


def build_plugin_job(weights: Path, options: dict, images: list[str]) -> Callable:
    from mmdet_yolov10 import YOLOv10Inferencer

    inferencer = YOLOv10Inferencer(weights, device="cpu", threads=THREADS, **options)

    def predict_image(image: np.ndarray, for_ap: bool) -> tuple:
        overrides = dict(score_thr=0.001, multi_label=True) if for_ap else {}
        predictions = inferencer(image, **overrides)["predictions"][0]
        return predictions["bboxes"], predictions["scores"], predictions["labels"]

    return _build_job(predict_image, inferencer.stream, images)


def build_ultralytics_job(weights: Path, images: list[str]) -> Callable:
    model = import_ultralytics().YOLO(weights, task="detect")
    options = dict(nms=False, verbose=False, device="cpu")

    def predict_image(image: np.ndarray, for_ap: bool) -> tuple:
        boxes = model.predict(image, conf=0.001 if for_ap else 0.25, **options)[0].boxes
        validate_thread_count()
        return boxes.xyxy.numpy(), boxes.conf.numpy(), boxes.cls.numpy()

    return _build_job(
        predict_image, lambda source: model.predict(source, stream=True, **options), images
    )


def compute_ap(results: list[tuple], data: Path) -> str:
    from mmdet_yolov10 import load_dataset
    from mmdet_yolov10.evaluation.coco_ap import evaluate_coco
    from mmdet_yolov10.evaluation.matching import match_image
    from mmdet_yolov10.evaluation.records import build_ground_truth
    from yolov10_runtime.postprocess.selection import Detections

    dataset = load_dataset(data, "val")
    infos = sorted(map(dataset.get_data_info, range(len(dataset))), key=lambda i: i["img_path"])
    matched = []
    for (boxes, scores, labels), info in zip(results, infos, strict=True):
        detections = Detections(np.reshape(boxes, (-1, 4)), np.array(scores), np.int64(labels))
        ground_truth = build_ground_truth(info["instances"])
        matched.append(match_image(detections.sort_by_score(), ground_truth))
    return f"{100 * evaluate_coco(matched, 80).summarize()['bbox_mAP']:.2f}"


def write_sources(images: list[str], directory: Path) -> dict[str, tuple[str, int]]:
    """Writes the FROM_FILES sources, and returns each one's path and image count."""
    for name in FROM_FILES[:2]:
        (directory / name).mkdir()
    video = cv2.VideoWriter(
        str(directory / "video.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 30, (1280, 720)
    )
    for index, path in enumerate(images):
        shutil.copy(path, directory / "directory")
        video.write(cv2.resize(cv2.imread(images[index // 8]), (1280, 720)))
    video.release()
    large = images[: max(len(images) // 3, 1)]
    for path in large:
        image = cv2.resize(cv2.imread(path), (4000, 3000), interpolation=cv2.INTER_CUBIC)
        noise = cv2.randu(np.empty_like(image), (0,) * 3, (6,) * 3)  # sensor noise
        cv2.imwrite(str(directory / "12-megapixel" / Path(path).name), cv2.add(image, noise))
    names, counts = (*FROM_FILES[:2], "video.mp4"), (len(images), len(large), len(images))
    return {row: (str(directory / name), n) for row, name, n in zip(FROM_FILES, names, counts)}


def compare_scale(
    scale: str, args: argparse.Namespace, images: list[str], sources: dict, directory: Path
) -> None:
    weights, is_trained = prepare_weights(scale, args.weights_dir, images, directory)

    @cache
    def export_once(export: Callable, variant: str | None) -> Path:
        data = directory / "calibration/data.yaml"
        return (
            run_in_new_process(export, weights, variant, data, is_trained) if variant else weights
        )

    for name in (name for name in args.rows if name in IN_MEMORY):
        plugin_variant, options, ultralytics_variant = IN_MEMORY[name]
        plugin_model = export_once(export_with_plugin, plugin_variant)
        ultralytics_model = export_once(export_with_ultralytics, ultralytics_variant)
        with WorkerProcess() as first, WorkerProcess() as second:
            first.start(build_plugin_job, plugin_model, options, images)
            second.start(build_ultralytics_job, ultralytics_model, images)
            times = time_in_turns([first, second], args.rounds)
            scores = ["", ""]
            if is_trained and not args.no_ap:
                predictions = (s.time(str(args.data / "val2017"), True)[1] for s in (first, second))
                scores = [first.call(compute_ap, results, args.data) for results in predictions]
        milliseconds = (1000 * seconds / len(images) for seconds in times)
        print_row(scale.upper(), name, *milliseconds, times[1] / times[0], *scores)

    if requested := [name for name in args.rows if name in FROM_FILES]:
        with ExitStack() as stack:
            workers = [stack.enter_context(WorkerProcess()) for _ in range(3)]
            workers[0].start(build_plugin_job, weights, {}, [])
            for worker, variant in zip(workers[1:], (None, "openvino")):
                worker.start(
                    build_ultralytics_job, export_once(export_with_ultralytics, variant), []
                )
            for name in requested:
                source, count = sources[name]
                times = [1000 * t / count for t in time_in_turns(workers, args.rounds, source)]
                fastest = min(times[1:])  # of Ultralytics' two fp32 backends
                print_row(scale.upper(), name, times[0], fastest, fastest / times[0], "", "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a directory in COCO's layout")
    parser.add_argument("--weights-dir", type=Path, default=Path("weights"))
    parser.add_argument("--scales", default="nsmblx")
    parser.add_argument("--rows", nargs="+", default=[*IN_MEMORY, *FROM_FILES])
    parser.add_argument("--images", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-ap", action="store_true")
    args = parser.parse_args()
    images = [str(path) for path in sorted((args.data / "train2017").glob("*.jpg"))[: args.images]]
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        repeat_coco(args.data, directory / "calibration", train=128, val=1)
        sources = write_sources(images, directory) if set(args.rows) & set(FROM_FILES) else {}
        columns = ("Plugin, ms", "Ultralytics, ms", "Ratio", "Plugin AP", "Ultralytics AP")
        print_header("Scale", "Comparison", *columns)
        for scale in args.scales:
            compare_scale(scale, args, images, sources, directory)


if __name__ == "__main__":
    main()
