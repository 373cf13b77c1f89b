"""Times the anti-aliasing resize of a video frame against plain bilinear and INTER_AREA.

python benchmarks/resizing.py
"""

import argparse
import time
import timeit
from collections.abc import Callable
from functools import partial

import cv2
import numpy as np
from harness import print_header, print_row

from yolov10_runtime.geometry.letterbox import compute_fitted_size, resize

FRAME_SHAPES = ((720, 1280), (1080, 1920), (1520, 2688), (2160, 3840))


def measure_cpu_milliseconds(function: Callable, call_count: int = 20) -> float:
    seconds = timeit.repeat(function, timer=time.process_time, repeat=7, number=call_count)
    return 1000 * min(seconds) / call_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--imgsz", type=int, default=640)
    imgsz = parser.parse_args().imgsz
    cv2.setNumThreads(1)
    print_header("Frame", "Anti-aliased, ms", "Bilinear, ms", "INTER_AREA, ms")
    for shape in FRAME_SHAPES:
        frame = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
        height, width = compute_fitted_size(*shape, imgsz)
        filters = [
            partial(resize, frame, height, width),
            partial(cv2.resize, frame, (width, height), interpolation=cv2.INTER_LINEAR),
            partial(cv2.resize, frame, (width, height), interpolation=cv2.INTER_AREA),
        ]
        print_row(f"{shape[1]}×{shape[0]}", *map(measure_cpu_milliseconds, filters))


if __name__ == "__main__":
    main()
