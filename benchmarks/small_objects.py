"""Times tiled prediction against Ultralytics with SAHI, and on images of up to 150 megapixels.

    python benchmarks/small_objects.py best.pth path/to/images

best.pth is N, trained on tiles. Ultralytics gets the same weights.
"""

import argparse
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from harness import (
    WorkerProcess,
    import_ultralytics,
    print_header,
    print_row,
    run_in_new_process,
    time_in_turns,
)


def convert_weights(weights: str, official: Path) -> tuple[int, int, int]:
    """Saves `weights` in the official layout, and returns their tile, imgsz and class count."""
    import torch

    from mmdet_yolov10.weights import convert_to_official, read_checkpoint

    checkpoint = read_checkpoint(weights)
    torch.save(convert_to_official(checkpoint.state_dict), official)
    return checkpoint.tile, checkpoint.imgsz, len(checkpoint.classes)


def build_plugin_job(weights: str, directory: str) -> Callable:
    from yolov10_runtime import YOLOv10Inferencer

    inferencer = YOLOv10Inferencer(weights)
    return lambda: sum(len(prediction.scores) for prediction in inferencer.stream(directory))


def build_ultralytics_job(
    official: Path, directory: str, tile: int, imgsz: int, class_count: int
) -> Callable:
    model = import_ultralytics().YOLO("yolov10n.yaml")
    import torch
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    # Only with 80 classes do the class towers have the width that fine-tuning keeps.
    state, converted = model.model.state_dict(), torch.load(official)
    for name, tensor in converted.items():
        if tensor.shape != state[name].shape:
            padding = torch.full_like(state[name][class_count:], -20 * name.endswith("bias"))
            converted[name] = torch.cat([tensor, padding])
    model.model.load_state_dict(converted)
    model.save(official)
    options = dict(model_path=str(official), image_size=imgsz, device="cpu")
    detector = AutoDetectionModel.from_pretrained("ultralytics", **options)
    sizes = dict(slice_height=tile, slice_width=tile, verbose=0)
    return lambda: sum(
        len(get_sliced_prediction(str(file), detector, **sizes).object_prediction_list)
        for file in sorted(Path(directory).glob("*.jpg"))
    )


def write_large_image(source: Path, side: int, file: Path) -> None:
    image = cv2.imread(str(source))
    repeats = (-(-side // image.shape[0]), -(-side // image.shape[1]), 1)
    cv2.imwrite(str(file), np.tile(image, repeats)[:side, :side])


def measure_large_image(weights: str, file: Path) -> tuple[int, float, int]:
    """Returns the detection count, seconds and peak MB of predicting and drawing one image."""
    from yolov10_runtime import YOLOv10Inferencer

    inferencer, start = YOLOv10Inferencer(weights), time.perf_counter()
    prediction = inferencer(file, out_dir=file.parent / "out")["predictions"][0]
    seconds = time.perf_counter() - start
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    return len(prediction["scores"]), seconds, peak_megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights")
    parser.add_argument("images")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    files = sorted(Path(args.images).glob("*.jpg"))
    with tempfile.TemporaryDirectory() as temporary:
        official, large = Path(temporary, "best.pt"), Path(temporary, "large.jpg")
        settings = run_in_new_process(convert_weights, args.weights, official)
        with WorkerProcess() as first, WorkerProcess() as second:
            first.start(build_plugin_job, args.weights, args.images)
            second.start(build_ultralytics_job, official, args.images, *settings)
            plugin_time, ultralytics_time = (
                1000 * t / len(files) for t in time_in_turns([first, second], args.rounds)
            )
        print_header("Plugin, ms per image", "Ultralytics with SAHI", "Ratio")
        print_row(round(plugin_time), round(ultralytics_time), ultralytics_time / plugin_time)
        print_header("Megapixels", "Objects", "Seconds, with drawing", "Peak MB")
        for side in (6100, 12240):
            run_in_new_process(write_large_image, files[0], side, large)
            print_row(
                round(side**2 / 1e6), *run_in_new_process(measure_large_image, args.weights, large)
            )


if __name__ == "__main__":
    main()
