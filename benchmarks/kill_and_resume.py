"""Kills training at random moments, half of them during a save, and resumes it each time.

    python benchmarks/kill_and_resume.py

Every killed run must finish with exactly the weights of an uninterrupted one.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from harness import TOOLS, print_header, print_row

from mmdet_yolov10.datasets.synthetic import write_shapes
from mmdet_yolov10.engine.run_directory import find_last_checkpoint
from mmdet_yolov10.weights import read_checkpoint


def start_training(data: Path, work_dir: Path, *extra: str) -> subprocess.Popen:
    flags = ["--data", data, "--work-dir", work_dir, "--epochs=4", "--imgsz=64", "--batch-size=4"]
    options = ["--cfg-options", "train_cfg.val_interval=1", "default_hooks.report.plots=False"]
    command = [sys.executable, TOOLS / "train.py", "yolov10_n_coco", *flags, *extra, *options]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def kill_training(
    process: subprocess.Popen, work_dir: Path, delay: float, during_save: bool
) -> None:
    while process.poll() is None and not (work_dir / ".run").exists():
        time.sleep(0.01)
    time.sleep(delay)
    while during_save and process.poll() is None and not any(work_dir.glob(".*.partial.pth")):
        time.sleep(0.001)
    process.kill()
    process.wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    kill_count, generator, failure_count = parser.parse_args().kills, random.Random(0), 0
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        data = write_shapes(directory / "data", train=8, val=4)
        assert start_training(data, directory / "uninterrupted").wait() == 0
        last = find_last_checkpoint(directory / "uninterrupted")
        duration = last.stat().st_mtime - (directory / "uninterrupted/.run").stat().st_mtime
        expected = read_checkpoint(last).state_dict
        print_header("Kill", "Killed", "During a save", "Resumed from", "Same weights")
        for number in range(1, kill_count + 1):
            run_directory = directory / str(number)
            process = start_training(data, run_directory)
            delay = generator.uniform(0, 0.9 * duration)
            kill_training(process, run_directory, delay, during_save=number % 2 == 0)
            was_saving = any(run_directory.glob(".*.partial.pth"))
            source = getattr(find_last_checkpoint(run_directory), "name", "the start")
            is_equal = start_training(data, run_directory, "--resume").wait() == 0
            is_equal = is_equal and bool(read_checkpoint(run_directory / "best.pth").meta["best"])
            actual = read_checkpoint(run_directory / last.name).state_dict if is_equal else {}
            is_equal = is_equal and all(torch.equal(actual[key], expected[key]) for key in expected)
            failure_count += not is_equal
            print_row(number, process.returncode != 0, was_saving, source, is_equal)
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
