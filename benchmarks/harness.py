"""Runs each implementation in its own process, and times them in alternation.

Ultralytics is only called, as a black box. It comes with the `benchmark` extra.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

TOOLS = Path(__file__).parent.parent / "tools"
THREADS = int(os.environ.get("BENCHMARK_THREADS", os.cpu_count() or 1))
_job: Any = None


def import_ultralytics(threads: int | None = THREADS) -> Any:
    """Imports Ultralytics in offline mode, with `threads` threads, or its default for None."""
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    os.environ.update(ORT_DISABLE_TELEMETRY="1")
    os.environ.setdefault("YOLO_CONFIG_DIR", tempfile.gettempdir())
    sys.modules.setdefault("openvino_telemetry", None)
    if threads:
        os.environ.update(OMP_NUM_THREADS=str(threads))
    import ultralytics
    import ultralytics.utils.torch_utils

    if threads:
        import torch

        ultralytics.utils.torch_utils.NUM_THREADS = threads
        torch.set_num_threads(threads)
    return ultralytics


def validate_thread_count() -> None:
    """Asserts that PyTorch still uses THREADS threads."""
    import torch

    assert torch.get_num_threads() == THREADS, f"{torch.get_num_threads()} threads"


def _redirect_output() -> None:
    if not os.environ.get("BENCHMARK_VERBOSE"):
        null_device = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null_device, 1)
        os.dup2(null_device, 2)


def _create_job(factory: Callable, arguments: tuple) -> None:
    global _job
    _job = factory(*arguments)


def _time_job(arguments: tuple) -> tuple[float, Any]:
    start = time.perf_counter()
    result = _job(*arguments)
    return time.perf_counter() - start, result


class WorkerProcess(ProcessPoolExecutor):
    """One spawned process, whose output is discarded unless BENCHMARK_VERBOSE is set."""

    def __init__(self) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"), _redirect_output)

    def call(self, function: Callable, *arguments: Any) -> Any:
        """Returns `function(*arguments)`, computed in the process."""
        return self.submit(function, *arguments).result()

    def start(self, factory: Callable, *arguments: Any) -> "WorkerProcess":
        """Calls `factory(*arguments)` in the process, and keeps the job that it returns."""
        self.call(_create_job, factory, arguments)
        return self

    def time(self, *arguments: Any) -> tuple[float, Any]:
        """Runs the job with `arguments`, and returns its wall time in seconds and its result."""
        return self.call(_time_job, arguments)


def run_in_new_process(function: Callable, *arguments: Any) -> Any:
    """Returns `function(*arguments)`, computed in a new process."""
    with WorkerProcess() as worker:
        return worker.call(function, *arguments)


def time_in_turns(workers: list[WorkerProcess], rounds: int, *arguments: Any) -> list[float]:
    """Returns each worker's median wall time in seconds, after one warm-up round."""
    times = [[worker.time(*arguments)[0] for worker in workers] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*times[1:])]


def measure_wall_time(command: list) -> float:
    """Runs Python with the arguments in `command`, and returns the wall time in seconds."""
    start = time.perf_counter()
    result = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{command} failed:\n{result.stderr[-2000:]}")
    return time.perf_counter() - start


def build_ultralytics_command(code: str, threads: int | None = THREADS) -> list:
    """Returns Python arguments that run `code` with Ultralytics' `YOLO` class in scope."""
    setup = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r}); import harness"
    check = "; harness.validate_thread_count()" if threads else ""
    return ["-c", f"{setup}; YOLO = harness.import_ultralytics({threads}).YOLO; {code}{check}"]


def run_parts(parser: argparse.ArgumentParser, benchmark_class: type) -> None:
    """Adds the common arguments to `parser`, and calls the requested `run_*` methods."""
    parts = [name.removeprefix("run_") for name in vars(benchmark_class) if name.startswith("run_")]
    parser.add_argument("data", type=Path)
    parser.add_argument("weights", type=Path)
    parser.add_argument("parts", nargs="*", default=parts, help=", ".join(parts))
    parser.add_argument("--work-dir", type=Path, required=True)
    benchmark = benchmark_class(args := parser.parse_intermixed_args())
    for part in args.parts:
        getattr(benchmark, f"run_{part}")()


def print_row(*values: Any) -> None:
    """Prints a Markdown table row, with three significant digits for a float."""
    texts = (f"{value:.3g}" if isinstance(value, float) else str(value) for value in values)
    print(f"| {' | '.join(texts)} |", flush=True)


def print_header(*titles: str) -> None:
    """Starts a Markdown table."""
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|")
