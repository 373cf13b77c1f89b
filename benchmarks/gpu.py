"""Checks the GPU path, times it beside Ultralytics, and profiles it. Exits with 1 on a failure.

    python benchmarks/gpu.py --data COCO --weights yolov10n.pt --fine-tune bccd/data.yaml [PART ...]

It runs from the source tree and needs no network. Of COCO it reads only val2017. Without a GPU it
runs the same steps, small, on the CPU.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import gpu_jobs as jobs
import psutil
from harness import (
    TOOLS,
    WorkerProcess,
    build_ultralytics_command,
    measure_wall_time,
    print_header,
    print_row,
    run_in_new_process,
)
from materials import prepare_weights, repeat_coco

TRAINING_TARGETS = {("n", 16): 3.0, ("s", 32): 2.5, ("s", 128): 2.0}
CALL_TARGETS = dict(n=4.0, s=4.0, x=2.5)
MAX_AP_DIFFERENCE = 0.1


def get_gpu_name() -> str | None:
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


@contextmanager
def start_workers(*starts: tuple) -> Iterator[list[WorkerProcess]]:
    """Runs each (factory, *arguments) in a process of its own, all at once, and then kills them."""
    workers = [WorkerProcess() for _ in starts]
    pids = [worker.submit(os.getpid) for worker in workers]
    try:
        with ThreadPoolExecutor(len(workers)) as pool:
            yield list(pool.map(lambda worker, start: worker.start(*start), workers, starts))
    finally:
        for process in (psutil.Process(pid.result()) for pid in pids):
            for member in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()


class Benchmark:
    """Each `run_*` method is one part."""

    def __init__(self, args: argparse.Namespace, directory: Path, is_gpu: bool) -> None:
        self.args, self.directory, self.rows = args, directory, list[tuple]()
        self.workload = jobs.Workload(*(("cuda", 640, 48, 60) if is_gpu else ("cpu", 64, 2, 3)))
        self.image_paths = sorted(map(str, args.data.glob("val2017/*.jpg")))
        self.trainings = TRAINING_TARGETS if is_gpu else {("n", 2): 3.0}
        self.calls = CALL_TARGETS if is_gpu else dict(n=4.0)
        self.compiled: dict[object, float] = {}
        self._weights: dict[str, Path] = {}

    @cached_property
    def repeated_dataset(self) -> Path:
        """The data.yaml of enough images for one epoch of timed steps, and 5,000 to score."""
        step_count = self.workload.untimed_steps + self.workload.step_count + 2
        counts = dict(train=step_count * max(batch for _, batch in self.trainings))
        counts["val"] = 5000 if self.workload.is_gpu else 16
        return repeat_coco(self.args.data, self.directory / "coco", only="val", **counts)

    def get_weights(self, scale: str) -> Path:
        if scale not in self._weights:
            source = self.args.weights.parent
            self._weights[scale] = prepare_weights(scale, source, self.image_paths, self.directory)[
                0
            ]
        return self._weights[scale]

    def add_row(self, name: str, *figures: object) -> None:
        self.rows.append((name, *figures))
        print_row(name, *figures)

    def run_checks(self) -> None:
        """The AP of fp32 scoring, and of the default prediction path, on the real labels."""
        labels = self.args.data / "annotations/instances_val2017.json"
        labels = labels if self.workload.is_gpu else self.repeated_dataset
        variants = {"fp32": [], "default prediction": ["--backend=torch", "--amp"]}

        def score(index: int, flags: list) -> float:
            work_dir = self.directory / f"check_{index}"
            flags = [*flags, f"--data={labels}", f"--imgsz={self.workload.imgsz}"]
            measure_wall_time(
                [TOOLS / "test.py", self.args.weights, *flags, "--work-dir", work_dir]
            )
            return 100 * json.loads((work_dir / "metrics.json").read_bytes())["coco/bbox_mAP"]

        with ThreadPoolExecutor() as pool:
            scores = list(pool.map(score, range(len(variants)), variants.values()))
        print("AP:", ", ".join(f"{name} {ap:.2f}" for name, ap in zip(variants, scores)))
        assert max(scores) - min(scores) <= MAX_AP_DIFFERENCE, scores

    def run_compiled(self) -> None:
        """Ultralytics with compile=True. All compile at once, and are then timed in turn."""
        starts = {
            job: (jobs.start_ultralytics_training, self.workload, self.repeated_dataset, *job, True)
            for job in self.trainings
        }
        with ThreadPoolExecutor() as pool:
            for scale, weights in zip(self.calls, pool.map(self.get_weights, self.calls)):
                options = dict(compile=True, quantize=16)
                arguments = (self.workload, weights, self.image_paths[:1] * 60, options)
                starts[scale] = (jobs.start_ultralytics_prediction, *arguments)
        with start_workers(*starts.values()) as workers:
            for key, worker in zip(starts, workers):
                self.compiled[key] = worker.time()[1] * (1000 if key in self.calls else 1)
                print("compile=True", key, f"{self.compiled[key]:.3g}", flush=True)

    def run_training(self) -> None:
        for job, target in self.trainings.items():
            common = (self.workload, self.repeated_dataset, *job)
            starts = (
                (jobs.start_training, *common, {}),
                (jobs.start_ultralytics_training, *common, False),
            )
            with start_workers(*starts) as workers:
                plugin, baseline = (worker.time()[1] for worker in workers)
            name = f"Training {job[0].upper()} at batch {job[1]}, images/s"
            compiled = round(self.compiled[job]) if job in self.compiled else ""
            self.add_row(name, round(plugin), round(baseline), compiled, plugin / baseline, target)

    def run_fine_tuning(self) -> None:
        source, epochs = self.args.fine_tune, 15 if self.workload.is_gpu else 1
        # Ultralytics writes caches beside the data and the weights.
        copy = shutil.copytree(
            source.parent, self.directory / "data", copy_function=shutil.copyfile
        )
        settings = dict(data=str(copy / source.name), epochs=epochs, imgsz=self.workload.imgsz)
        flags = [f"--{key}={value}" for key, value in settings.items()]
        flags += ["--weights", self.args.weights, "--work-dir", self.directory / "fine_tuned"]
        plugin = measure_wall_time([TOOLS / "train.py", "yolov10_n_finetune", *flags])
        settings |= dict(nms=False, amp=True, project=str(self.directory))
        code = f"YOLO({str(self.get_weights('n'))!r}).train(**{settings})"
        baseline = measure_wall_time(build_ultralytics_command(code, None))
        self.add_row(
            f"Fine-tuning N, {epochs} epochs, s", plugin, baseline, "", baseline / plugin, 2.0
        )

    def run_prediction(self) -> None:
        variants = [(jobs.start_prediction, {}), (jobs.start_ultralytics_prediction, {})]
        variants += [(jobs.start_ultralytics_prediction, dict(quantize=16))] * self.workload.is_gpu
        with ThreadPoolExecutor() as pool:
            files = list(pool.map(self.get_weights, self.calls))
        starts = [(f, self.workload, w, self.image_paths, o) for w in files for f, o in variants]
        with start_workers(*starts) as all_workers:
            for index, (scale, target) in enumerate(self.calls.items()):
                workers = all_workers[index * len(variants) :][: len(variants)]
                rounds = [[1000 * worker.time()[1] for worker in workers] for _ in range(2)]
                plugin, *baselines = map(statistics.mean, zip(*rounds))
                figures = (
                    plugin,
                    min(baselines),
                    self.compiled.get(scale, ""),
                    min(baselines) / plugin,
                    target,
                )
                self.add_row(f"One call of {scale.upper()} on an array, ms", *figures)
            directory = self.directory / "images"
            directory.mkdir()
            for index in range(600 if self.workload.is_gpu else 8):
                shutil.copyfile(
                    self.image_paths[index % len(self.image_paths)], directory / f"{index}.jpg"
                )
            workers = all_workers[: len(variants)]
            first, second = ([worker.time(str(directory)) for worker in workers] for _ in range(2))
            for name, results in (("first pass", first), ("second pass", second)):
                plugin, *baselines = (count / seconds for seconds, count in results)
                figures = (round(plugin), round(max(baselines)), "", plugin / max(baselines), 3.0)
                self.add_row(f"N on a directory of JPEGs, {name}, images/s", *figures)

    def run_scoring(self) -> None:
        data, imgsz = self.repeated_dataset, self.workload.imgsz
        flags = ["--data", data.parent / "annotations/instances_val2017.json", f"--imgsz={imgsz}"]
        flags += ["--work-dir", self.directory / "scored"]
        plugin = measure_wall_time([TOOLS / "test.py", self.args.weights, *flags])
        options = dict(data=str(data), imgsz=imgsz, nms=False, save_json=True)
        options |= dict(project=str(self.directory))
        code = f"YOLO({str(self.get_weights('n'))!r}).val(**{options})"
        baseline = measure_wall_time(build_ultralytics_command(code, None))
        self.add_row("`test.py` with N, s", plugin, baseline, "", baseline / plugin, 2.0)

    def run_profile(self) -> None:
        """The gain of CUDA graphs on a step without the loader, and the step's kernels."""
        variants = ["eager", "graphs"] if self.workload.is_gpu else ["eager"]
        with WorkerProcess() as worker:
            for scale, batch_size in self.trainings:
                print_header(
                    "Step", "Variant", "ms", "Images/s", "Set-up, s", "Peak GB", "First loss"
                )
                for variant in variants:
                    job = (self.workload, self.repeated_dataset, scale, batch_size, variant)
                    step = worker.call(jobs.measure_steps, *job)
                    assert step["is_captured"] or variant == "eager", "it ran eagerly"
                    rate = round(1000 * batch_size / step["milliseconds"])
                    figures = [step[key] for key in ("set_up_seconds", "peak_gb", "first_loss")]
                    name = f"{scale.upper()} at {batch_size}"
                    print_row(name, variant, step["milliseconds"], rate, *figures)
                kernels = step["kernels"]
                print_header("Kernel", "Calls", "ms")
                print_row("All", sum(k[1] for k in kernels), sum(k[2] for k in kernels))
                for kernel in kernels[: self.args.kernel_count]:
                    print_row(*kernel)


def main() -> int:
    parts: dict[str, Callable] = {
        name.removeprefix("run_"): method
        for name, method in vars(Benchmark).items()
        if name.startswith("run_")
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--data", type=Path, required=True, help="a directory in COCO's layout")
    parser.add_argument("--weights", type=Path, required=True, help="the official yolov10n.pt")
    parser.add_argument("--fine-tune", type=Path, required=True, help="a data.yaml")
    parser.add_argument("--kernel-count", type=int, default=12, help="rows of each profile")
    args, failure_count = parser.parse_args(), 0
    sys.path.insert(0, str(TOOLS.parent))
    paths = [str(TOOLS.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    name = run_in_new_process(get_gpu_name)
    print(f"On {name or 'the CPU, which only exercises the script'}, {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        benchmark = Benchmark(args, Path(directory), is_gpu=bool(name))
        for part in args.parts if name else [part for part in args.parts if part != "compiled"]:
            start = time.perf_counter()
            try:
                parts[part](benchmark)
            except Exception:  # GPU time is expensive, so the other parts still run
                failure_count += 1
                traceback.print_exc(file=sys.stdout)
            print(f"({part}: {time.perf_counter() - start:.0f} s)", flush=True)
    print_header("Work", "Plugin", "Ultralytics", "With compile=True", "Ratio", "Target")
    for cells in benchmark.rows:
        print_row(*cells)
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
