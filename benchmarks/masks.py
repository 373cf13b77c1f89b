"""Measures instance masks on the car parts, beside Ultralytics' segmentation head on YOLOv10-N.

    python benchmarks/masks.py CARPARTS yolov10n.pt --work-dir DIRECTORY [PART ...]

Each side trains for 15 epochs at 320 px with its defaults, and pycocotools scores its predictions
on the test split. Finished runs in DIRECTORY are reused.
"""

import argparse
import contextlib
import json
import resource
import shutil
import statistics
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path

import cv2
import numpy as np
from harness import (
    THREADS,
    TOOLS,
    WorkerProcess,
    build_ultralytics_command,
    import_ultralytics,
    measure_wall_time,
    print_header,
    print_row,
    run_in_new_process,
    run_parts,
    time_in_turns,
)

SIDES, IMGSZ = ("plugin", "ultralytics"), 320


def write_ultralytics_files(data: Path, directory: Path) -> None:
    """Writes the dataset as YOLO polygons, and YOLOv10-N with a Segment head as its last layer."""
    from mmdet_yolov10.datasets import YOLOv10Dataset
    from yolov10_runtime.geometry.polygons import connect_polygons

    for split in ("train", "val"):
        dataset = YOLOv10Dataset(data, split, with_mask=True)
        for subdirectory in ("images", "labels"):
            (directory / subdirectory / split).mkdir(parents=True, exist_ok=True)
        for info in map(dataset.get_data_info, range(len(dataset))):
            path, lines = Path(info["img_path"]), []
            for instance in info["instances"]:
                points = connect_polygons([np.reshape(part, (-1, 2)) for part in instance["mask"]])
                values = (points / (info["width"], info["height"])).clip(0, 1).flat
                lines.append(" ".join([str(instance["bbox_label"]), *(f"{v:.6f}" for v in values)]))
            shutil.copyfile(path, directory / "images" / split / path.name)
            (directory / "labels" / split / f"{path.stem}.txt").write_text("\n".join(lines))
    model = import_ultralytics().YOLO("yolov10n.yaml").model.yaml
    model["head"][-1] = [[16, 19, 22], 1, "Segment", ["nc", 32, 256]]
    model.pop("end2end", None)
    (directory / "yolov10n-seg.yaml").write_text(json.dumps(model))
    settings = dict(path=str(directory), train="images/train", val="images/val")
    names = list(dataset.metainfo["classes"])
    (directory / "data.yaml").write_text(json.dumps(dict(settings, names=names)))


def build_predictor(side: str, weights: Path, score_thr: float = 0.25) -> Callable:
    """Returns a function from a BGR image to its boxes, scores, labels and full-size masks."""
    if side == "plugin":
        from yolov10_runtime import YOLOv10Inferencer

        options = dict(device="cpu", threads=THREADS, score_thr=score_thr, raw=score_thr < 0.25)
        inferencer = YOLOv10Inferencer(weights, **options)

        def predict(image: np.ndarray) -> tuple:
            (result,) = inferencer.stream(image, multi_label=score_thr < 0.25)
            return result.bboxes, result.scores, result.labels, result.masks.to_array()

        return predict
    model = import_ultralytics().YOLO(weights)

    def predict_with_ultralytics(image: np.ndarray) -> tuple:
        (result,) = model.predict(image, conf=score_thr, retina_masks=True, verbose=False)
        masks = result.masks.data.numpy() if result.masks else ()
        return *(x.numpy() for x in (result.boxes.xyxy, result.boxes.conf, result.boxes.cls)), masks

    return predict_with_ultralytics


def measure_ap(side: str, weights: Path, data: Path) -> list[float]:
    """Returns pycocotools' mask AP and box AP on the test split, in points."""
    import hotcoco
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    predict, results = build_predictor(side, weights, 0.001), []
    coco = COCO(next(data.glob("annotations/*test*.json")))
    category_ids = sorted(coco.cats)
    for image_id, entry in coco.imgs.items():
        rows = zip(*predict(cv2.imread(data / "test" / entry["file_name"])))
        for (left, top, right, bottom), score, label, mask in rows:
            row = dict(image_id=image_id, category_id=category_ids[int(label)], score=score)
            rle = hotcoco.mask.encode(mask.astype(bool, copy=False))
            results.append(
                dict(row, bbox=[left, top, right - left, bottom - top], segmentation=rle)
            )
    scores = []
    for iou_type in ("segm", "bbox"):
        evaluation = COCOeval(coco, coco.loadRes(results), iou_type)
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
        scores.append(100 * evaluation.stats[0])
    return scores


def build_timed_job(side: str, weights: Path, paths: list[Path], side_length: int) -> Callable:
    predict, images = build_predictor(side, weights), list(map(cv2.imread, paths))
    if side_length:
        scales = [side_length / max(image.shape) for image in images]
        images = [cv2.resize(image, None, None, s, s) for image, s in zip(images, scales)]
    return lambda: sum(len(predict(image)[3]) for image in images)


def measure_large_image(weights: Path, path: Path) -> tuple:
    """Returns the detection count, the seconds and the peak MB for RLEs of 24 megapixels."""
    from yolov10_runtime import YOLOv10Inferencer

    image, start = cv2.resize(cv2.imread(path), (6000, 4000)), time.perf_counter()
    results = YOLOv10Inferencer(weights, score_thr=0, max_det=300)(image, return_vis=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    return len(results["predictions"][0]["masks"]), time.perf_counter() - start, peak


class Benchmark:
    """Each `run_*` method is one part."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.directory = args, args.work_dir.absolute()
        self.images = sorted(args.data.glob("test/*"))

    def train(self, side: str, seed: int) -> tuple[Path, float]:
        """Trains unless the run has finished. Returns its best weights and its wall time."""
        run = self.directory / f"{side}_{seed}"
        if not (record := run / "seconds.json").is_file():
            record.write_text(str(measure_wall_time(self._build_command(side, seed, run))))
        return run / ("best.pth" if side == "plugin" else "weights/best.pt"), float(
            record.read_text()
        )

    def _build_command(self, side: str, seed: int, run: Path) -> list:
        if side == "plugin":
            flags = ["--data", self.args.data, "--weights", self.args.weights, "--work-dir", run]
            flags += ["--epochs=15", f"--imgsz={IMGSZ}", f"--seed={seed}"]
            return [TOOLS / "train.py", "yolov10_n_seg_finetune", *flags]
        if not (data := self.directory / "yolo/data.yaml").is_file():
            run_in_new_process(write_ultralytics_files, self.args.data, data.parent)
        options = dict(data=str(data), epochs=15, imgsz=IMGSZ, batch=16, seed=seed, device="cpu")
        options |= dict(fliplr=0, project=str(run.parent), name=run.name)  # its classes have sides
        model, weights = data.with_name("yolov10n-seg.yaml"), self.args.weights.absolute()
        model_code = f"YOLO({str(model)!r}, task='segment').load({str(weights)!r})"
        return build_ultralytics_command(f"{model_code}.train(**{options})")

    def run_training(self) -> None:
        print_header("Implementation", "Seed", "Mask AP", "Box AP", "Seconds")
        rows: dict[str, list] = {side: [] for side in self.args.sides}
        for seed, side in product(self.args.seeds, self.args.sides):
            weights, seconds = self.train(side, seed)
            if not (file := self.directory / f"{side}_{seed}/scores.json").is_file():
                scores = run_in_new_process(measure_ap, side, weights, self.args.data)
                file.write_text(json.dumps(scores))
            rows[side].append([*json.loads(file.read_text()), round(seconds)])
            print_row(side, seed, *rows[side][-1])
        for side, values in rows.items():
            *scores, seconds = map(statistics.mean, zip(*values))
            print_row(side, "mean", *scores, round(seconds))

    def run_prediction(self) -> None:
        """Times each side's default call, from an array to dense masks of the image's size."""
        print_header("Long side", "Plugin, ms", "Ultralytics, ms", "Ratio")
        for side_length, paths in ((0, self.images), (1920, self.images[:20])):
            with contextlib.ExitStack() as stack:
                workers = [stack.enter_context(WorkerProcess()) for _ in SIDES]
                for worker, side in zip(workers, SIDES):
                    weights = self.train(side, self.args.seeds[0])[0]
                    worker.start(build_timed_job, side, weights, paths, side_length)
                times = [1000 * seconds / len(paths) for seconds in time_in_turns(workers, 5)]
            print_row(side_length or "as stored", *times, times[0] / times[1])

    def run_memory(self) -> None:
        """Encodes and draws 300 masks on a 24-megapixel image."""
        weights = self.train("plugin", self.args.seeds[0])[0]
        print_header("Masks", "Seconds", "Peak MB")
        print_row(*run_in_new_process(measure_large_image, weights, self.images[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES, help="to train")
    run_parts(parser, Benchmark)


if __name__ == "__main__":
    main()
