"""Measures how time and memory scale with label files, image counts and stream length.

python benchmarks/scaling.py labels images split stream --weights path/to/yolov10n.pt
"""

import argparse
import json
import os
import resource
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import psutil
from harness import WorkerProcess, print_header, print_row, run_in_new_process

COCO_BOX_COUNT = 860_000
JPEG = cv2.imencode(".jpg", np.zeros((48, 64, 3), np.uint8))[1].tobytes()


def _measure_load(path: Path) -> tuple[float, float]:
    """Returns the seconds and the peak additional MB that loading the val split takes."""
    from mmdet_yolov10 import load_dataset

    before, start = psutil.Process().memory_info().rss / 2**20, time.perf_counter()
    load_dataset(path, "val")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return time.perf_counter() - start, peak - before


def _measure_worker_memory(path: Path) -> float:
    """Returns a forked worker's unique memory in MB, after it reads a seventh of the labels."""
    from mmdet_yolov10 import load_dataset

    dataset, (reader, writer) = load_dataset(path, "val"), os.pipe()
    if os.fork() == 0:
        for index in range(0, len(dataset), 7):
            dataset.get_data_info(index)
        os.write(writer, str(psutil.Process().memory_full_info().uss / 2**20).encode())
        os._exit(0)
    return float(os.read(reader, 64))


def _write_images(directory: Path, count: int) -> None:
    directory.mkdir(parents=True)
    for index in range(count):
        (directory / f"{index}.jpg").write_bytes(JPEG)


def benchmark_labels(directory: Path, args: argparse.Namespace) -> None:
    print_header("Boxes", "First load, s", "Peak MB", "Cached, s", "Peak MB", "Worker's unique MB")
    _write_images(directory / "val", 20_000)
    for box_count in (COCO_BOX_COUNT, 10 * COCO_BOX_COUNT):
        count = box_count // 430
        images = [dict(id=i, file_name=f"{i}.jpg", width=64, height=48) for i in range(count)]
        with (directory / "val.json").open("w") as file:
            file.write(
                f'{{"images": {json.dumps(images)}, "categories": [{{"id": 1, "name": "a"}}]'
            )
            for n in range(box_count):
                box = [n % 43, n // 43 % 10, 10.5, 20.5]
                file.write(', "annotations": [' if n == 0 else ",")
                file.write(
                    f'{{"id": {n}, "image_id": {n // 430}, "category_id": 1, "bbox": {box}}}'
                )
            file.write("]}")
        first, cached = (
            run_in_new_process(_measure_load, directory / "val.json") for _ in range(2)
        )
        worker_memory = run_in_new_process(_measure_worker_memory, directory / "val.json")
        print_row(
            f"{box_count:,}",
            first[0],
            round(first[1]),
            cached[0],
            round(cached[1]),
            round(worker_memory),
        )


def benchmark_images(directory: Path, args: argparse.Namespace) -> None:
    print_header("YOLO images", "First check, s", "Cached, s")
    _write_images(directory / "images/val", 100_000)
    (directory / "labels/val").mkdir(parents=True)
    for index in range(100_000):
        (directory / f"labels/val/{index}.txt").write_text("0 0.5 0.5 0.2 0.2\n0 0.3 0.3 0.1 0.1\n")
    (directory / "data.yaml").write_text("val: images/val\nnames: [a]\n")
    print_row("100,000", *(run_in_new_process(_measure_load, directory)[0] for _ in range(2)))


def _time_split(frame_count: int, noise: int) -> float:
    """Returns the CPU seconds that selecting the validation images takes, after decoding."""
    from mmdet_yolov10.datasets.annotations import AnnotationTableBuilder
    from mmdet_yolov10.datasets.splitting.hold_out import select_held_out

    generator, builder = np.random.default_rng(0), AnnotationTableBuilder()
    for frame, label in enumerate(generator.choice(3, frame_count, p=[0.9, 0.09, 0.01])):
        builder.add_box(frame, label, (0, 0, 9, 9), 1)
    paths = [f"/camera/{frame:06}.jpg" for frame in range(frame_count)]
    frames = builder.build(["a", "b", "c"], paths, range(frame_count), [(48, 64)] * frame_count)
    frames.digests = generator.integers(2**62, size=frame_count)
    frames.thumbnails = generator.integers(2 * noise + 1, size=(frame_count, 256), dtype=np.uint8)
    frames.thumbnails += generator.integers(40, 180, 256, np.uint8)  # the static scene
    start = time.process_time()
    select_held_out(frames, "camera")
    return time.process_time() - start


def benchmark_split(directory: Path, args: argparse.Namespace) -> None:
    print_header("Fixed camera, noise in grey levels", "15,000 frames, CPU s", "150,000", "Ratio")
    with WorkerProcess() as worker:
        for noise in (2, 15):
            small, large = (
                min(worker.call(_time_split, count, noise) for _ in range(3))
                for count in (15_000, 150_000)
            )
            print_row(f"±{noise}", small, large, large / small)


def benchmark_stream(directory: Path, args: argparse.Namespace) -> None:
    from mmdet_yolov10 import YOLOv10Inferencer

    inferencer = YOLOv10Inferencer(args.weights, imgsz=160, score_thr=0.002)
    generator = np.random.default_rng(0)
    noise = generator.integers(0, 256, (300, 300, 3), np.uint8)
    frames = (noise[:h, :w] for h, w in generator.integers(100, 300, (10_000, 2)))
    print_header("Frames of mixed sizes", "Memory, MB")
    for count, _ in enumerate(inferencer.stream(frames), 1):
        if count % 2000 == 0:
            print_row(count, psutil.Process().memory_info().rss // 2**20)


def main() -> None:
    parts = dict(
        labels=benchmark_labels,
        images=benchmark_images,
        split=benchmark_split,
        stream=benchmark_stream,
    )
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--weights", default="yolov10n")
    args = parser.parse_args()
    for name in args.parts:
        with tempfile.TemporaryDirectory() as temporary:
            os.environ["YOLOV10_CACHE"] = f"{temporary}/.cache"
            parts[name](Path(temporary), args)


if __name__ == "__main__":
    main()
