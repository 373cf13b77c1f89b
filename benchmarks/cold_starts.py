"""Counts the cold starts under OpenVINO that hang, each in a new process with a cached graph.

`command` predicts a short video with tools/predict.py. `threads` shares one inferencer among eight
threads that make their first call together; `inferencers` gives each thread its own inferencer.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np

ROOT = Path(__file__).parent.parent
IMGSZ = 64  # the race is at the start, so a small input loses nothing
THREAD_PROGRAM = f"""
import sys, threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from yolov10_runtime import YOLOv10Inferencer

sys.setswitchinterval(1e-5)
weights, mode = sys.argv[1:]
thread_count = 8 if mode == "threads" else 3
barrier = threading.Barrier(thread_count)

def load_inferencer():
    return YOLOv10Inferencer(weights, "openvino", imgsz={IMGSZ}, score_thr=0, max_det=3)

shared = load_inferencer() if mode == "threads" else None

def predict(index):
    barrier.wait()
    return (shared or load_inferencer())(np.full((48, 64, 3), index, np.uint8))

with ThreadPoolExecutor(thread_count) as pool:
    list(pool.map(predict, range(thread_count)))
"""


def write_video(path: Path) -> None:
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 10, (64, 48))
    for frame in np.random.default_rng(0).integers(0, 256, (8, 48, 64, 3), np.uint8):
        writer.write(frame)
    writer.release()


def build_command(mode: str, weights: str, video: Path, output_directory: Path) -> list[str]:
    if mode != "command":
        return [sys.executable, "-c", THREAD_PROGRAM, weights, mode]
    flags = ["--backend=openvino", f"--imgsz={IMGSZ}", f"--out-dir={output_directory}"]
    return [sys.executable, str(ROOT / "tools/predict.py"), weights, str(video), *flags]


def run_until_timeout(command: list[str], timeout: float) -> bool:
    """Returns whether the command finished within `timeout` seconds. Raises if it failed."""
    env = dict(os.environ, PYTHONPATH=str(ROOT))
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=env)
    except subprocess.TimeoutExpired:
        return False
    if result.returncode:
        raise RuntimeError(f"Exit status {result.returncode}:\n{result.stderr}")
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights")
    parser.add_argument("--mode", choices=["command", "threads", "inferencers"], default="command")
    parser.add_argument("--starts", type=int, default=200)
    parser.add_argument("--timeout", type=float, default=60, help="seconds that count as a hang")
    parser.add_argument("--busy", type=int, default=os.cpu_count(), help="competing processes")
    args = parser.parse_args()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_video(video := directory / "video.mp4")
        run_until_timeout(build_command("command", args.weights, video, directory / "warm"), 600)
        for _ in range(args.busy):
            process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
            stack.enter_context(process)
            stack.callback(process.kill)
        hang_count, max_seconds = 0, 0.0
        for index in range(args.starts):
            command = build_command(args.mode, args.weights, video, directory / str(index))
            start = time.monotonic()
            if run_until_timeout(command, args.timeout):
                max_seconds = max(max_seconds, time.monotonic() - start)
            else:
                hang_count += 1
    print(
        f"{args.mode}: {hang_count} of {args.starts} cold starts hung; "
        f"the slowest other one took {max_seconds:.1f} s."
    )
    return int(hang_count > 0)


if __name__ == "__main__":
    sys.exit(main())
