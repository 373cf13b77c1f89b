"""What benchmarks/gpu.py runs in its subprocesses. Each `start_*` returns what is to be timed."""

import multiprocessing
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from harness import import_ultralytics

_WARM_UP_STEPS = 6
_PREFETCHED_STEPS = 34  # more than either loader's workers load while a run waits for its turn


class Workload(NamedTuple):
    device: str
    imgsz: int
    step_count: int  # timed training steps
    call_count: int  # timed prediction calls

    @property
    def is_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def untimed_steps(self) -> int:
        return _WARM_UP_STEPS + _PREFETCHED_STEPS * self.is_gpu


def read_clock() -> float:
    import torch

    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class _PacedTraining:
    """Trains on a thread, which waits after its warm-up until it is called."""

    def __init__(self, workload: Workload, batch_size: int) -> None:
        multiprocessing.set_start_method("fork", force=True)  # as outside a spawned process
        self.workload, self.batch_size, self.step_index = workload, batch_size, 0
        self.ready, self.rate, self.turn = Future(), Future(), threading.Event()

    def start(self, train: Callable) -> Callable:
        def run() -> None:
            try:
                train()
            except BaseException as error:
                (self.rate if self.ready.done() else self.ready).set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        self.ready.result()
        return lambda: (self.turn.set(), self.rate.result())[1]

    def count_step(self, *args: object, **kwargs: object) -> None:
        self.step_index += 1
        if self.step_index == _WARM_UP_STEPS:
            self.ready.set_result(None)
            self.turn.wait()
        if self.step_index == self.workload.untimed_steps:
            self.start_time = read_clock()
        if self.step_index == self.workload.untimed_steps + self.workload.step_count:
            seconds = read_clock() - self.start_time
            self.rate.set_result(self.batch_size * self.workload.step_count / seconds)
            threading.Event().wait()  # until the process is killed


def start_training(
    workload: Workload, data: Path, scale: str, batch_size: int, options: dict
) -> Callable:
    from mmdet_yolov10 import train
    from mmdet_yolov10.engine import YOLOv10EpochHook

    paced = _PacedTraining(workload, batch_size)
    YOLOv10EpochHook.after_train_iter = paced.count_step
    work_dir = data.parent / f"run_{time.time_ns()}"
    flags = dict(data=data, batch_size=batch_size, imgsz=workload.imgsz, work_dir=work_dir)
    return paced.start(lambda: train(f"yolov10_{scale}_coco", cfg_options=options, **flags))


def start_ultralytics_training(
    workload: Workload, data: Path, scale: str, batch_size: int, compiled: bool
) -> Callable:
    paced, model = (
        _PacedTraining(workload, batch_size),
        import_ultralytics(None).YOLO(f"yolov10{scale}.yaml"),
    )
    model.add_callback("on_train_batch_end", paced.count_step)
    options = dict(data=data, imgsz=workload.imgsz, batch=batch_size, optimizer="SGD", amp=True)
    options |= dict(nms=False, plots=False, compile=compiled, device=workload.device)
    return paced.start(lambda: model.train(project=data.parent / str(time.time_ns()), **options))


def _time_predictions(workload: Workload, predict: Callable, image_paths: list[str]) -> Callable:
    import cv2

    images = [cv2.imread(path) for path in image_paths[: workload.call_count]]
    for image in images:  # every shape, so that no set-up is timed
        predict(image)

    def measure_median_seconds() -> float:
        times = []
        for image in images:
            start = time.perf_counter()
            predict(image)
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    return measure_median_seconds


def start_prediction(
    workload: Workload, weights: Path, image_paths: list[str], options: dict
) -> Callable:
    from yolov10_runtime import YOLOv10Inferencer

    inferencer = YOLOv10Inferencer(weights, imgsz=workload.imgsz, **options)
    time_calls = _time_predictions(workload, inferencer, image_paths)
    return lambda source=None: sum(1 for _ in inferencer.stream(source)) if source else time_calls()


def start_ultralytics_prediction(
    workload: Workload, weights: Path, image_paths: list[str], options: dict
) -> Callable:
    model = import_ultralytics(None).YOLO(weights)
    options = dict(options, nms=False, imgsz=workload.imgsz, device=workload.device, verbose=False)
    time_calls = _time_predictions(
        workload, lambda image: model.predict(image, **options)[0].boxes.data.cpu(), image_paths
    )

    def count_results(source: str) -> int:
        results = model.predict(source, stream=True, **options)
        return sum(result.boxes.data.cpu() is not None for result in results)

    return lambda source=None: count_results(source) if source else time_calls()


def profile_kernels(run: Callable) -> list[tuple[str, int, float]]:
    """Returns (name, count, milliseconds) of the kernels of one call, the slowest first."""
    import torch
    from torch.profiler import ProfilerActivity, profile

    is_gpu = torch.cuda.is_initialized()
    with profile(activities=[ProfilerActivity.CUDA if is_gpu else ProfilerActivity.CPU]) as result:
        run()
        read_clock()
    counts, times = Counter(), Counter()
    for event in result.key_averages():
        if microseconds := event.device_time_total if is_gpu else event.self_cpu_time_total:
            name = event.key.removeprefix("void ").replace("at::native::", "")
            name = name.replace("(anonymous namespace)::", "")[:110]
            counts[name] += event.count
            times[name] += microseconds / 1000
    return [(name, counts[name], milliseconds) for name, milliseconds in times.most_common()]


def measure_steps(
    workload: Workload, data: Path, scale: str, batch_size: int, variant: str
) -> dict:
    """Times training steps on batches in pinned memory, so without the loader.

    `variant` is 'eager' or 'graphs'.
    """
    import torch
    from mmengine.optim import build_optim_wrapper
    from mmengine.registry import init_default_scope

    from mmdet_yolov10 import load_dataset
    from mmdet_yolov10.config.resolve import apply_settings
    from mmdet_yolov10.engine.captured_step import CapturedTrainStep
    from mmdet_yolov10.models.build import build_model

    init_default_scope("mmdet")
    torch.manual_seed(0)
    cfg = apply_settings(f"yolov10_{scale}_coco", imgsz=workload.imgsz)
    torch.backends.cudnn.benchmark = cfg.env_cfg.cudnn_benchmark
    dataset = load_dataset(data, "train", cfg.train_dataloader.dataset.pipeline)
    items = [dataset[index % len(dataset)] for index in range(batch_size)]
    images = torch.stack([item["inputs"].permute(1, 2, 0) for item in items])
    images = (images.pin_memory() if workload.is_gpu else images).permute(0, 3, 1, 2)
    batch = dict(inputs=images, data_samples=[item["data_samples"] for item in items])
    model = build_model(cfg.model).to(workload.device).train()
    cfg.optim_wrapper.update(accumulative_counts=max(64 // batch_size, 1))
    cfg.optim_wrapper.optimizer.lr = 1e-4
    wrapper, start = build_optim_wrapper(model, cfg.optim_wrapper), read_clock()
    step = lambda data_batch: model.train_step(data_batch, wrapper)  # noqa: E731
    if variant == "graphs":
        step = CapturedTrainStep(model, wrapper)
    first_loss = float(step(batch)["loss"].detach())
    set_up_seconds = read_clock() - start
    for _ in range(4 * wrapper.batches_per_step):
        step(batch)
    step_count, start = workload.step_count // 2, read_clock()
    for _ in range(step_count):
        step(batch)
    milliseconds = 1000 * (read_clock() - start) / step_count
    return dict(
        milliseconds=milliseconds,
        set_up_seconds=set_up_seconds,
        first_loss=first_loss,
        is_captured=bool(getattr(step, "graphs", None)),
        peak_gb=torch.cuda.max_memory_reserved() / 1e9 if workload.is_gpu else 0.0,
        kernels=profile_kernels(lambda: step(batch)),
    )
