"""Measures each CPU kernel's gain by switching it off, on a whole training step or call.

    python benchmarks/cpu_kernels.py

Times are the CPU time of one thread. Each ratio is the median over rounds that interleave the
variants, so it holds on a busy machine. Memory is the peak of the tensors that one call allocates.
A kernel is kept only if it gains 5% of the time or a fifth of the memory.
"""

import argparse
import itertools
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from harness import print_header, print_row
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

from mmdet_yolov10.acceleration.cpu import accelerate, depthwise, norm_act, unit, winograd
from mmdet_yolov10.config.files import load_config
from mmdet_yolov10.models.build import build_model
from mmdet_yolov10.models.fuse import create_fused_copy
from mmdet_yolov10.models.layers import ConvUnit
from mmdet_yolov10.utils.precision import has_cpu_bf16

Switch = Callable[[], AbstractContextManager]


def disable_kernel(module: Any) -> Switch:
    """Returns a switch under which the kernel in `module` is never applicable."""
    return partial(patch.object, module, "is_applicable", lambda *arguments: False)


def generate_batch(batch_size: int, imgsz: int) -> dict:
    """Returns random uint8 images with eight boxes each."""
    samples = []
    for _ in range(batch_size):
        corners, sizes = torch.rand(2, 8, 2) * imgsz / 2
        instances = InstanceData(
            bboxes=torch.cat([corners, corners + sizes], 1), labels=torch.randint(80, (8,))
        )
        metainfo = dict(img_shape=(imgsz, imgsz), ori_shape=(imgsz, imgsz), scale_factor=(1, 1))
        samples.append(DetDataSample(gt_instances=instances, metainfo=metainfo))
    images = torch.randint(256, (batch_size, 3, imgsz, imgsz), dtype=torch.uint8)
    return dict(inputs=list(images), data_samples=samples)


def build_training_step(name: str, batch: dict, use_bf16: bool = False) -> Callable[[], None]:
    model: Any = build_model(load_config(name).model).train()
    accelerate(model, huge_pages=True)
    optimizer = torch.optim.SGD(model.parameters(), 1e-5, 0.9, foreach=True)

    def run_step() -> None:
        with torch.autocast("cpu", enabled=use_bf16):
            losses = model(**model.data_preprocessor(batch, True), mode="loss")
        model.parse_losses(losses)[0].backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def build_prediction_call(name: str, batch: dict) -> Callable[[], None]:
    model: Any = build_model(load_config(name).model).train()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():  # with the initial statistics, activations would decay to denormals
        model(model.data_preprocessor(batch)["inputs"])
    model = create_fused_copy(model, rearrange=True)
    accelerate(model)
    return torch.inference_mode()(partial(model.test_step, batch))


def measure_cpu_time(run: Callable[[], None], switch: Switch) -> float:
    with switch():
        start = time.process_time()
        run()
        return time.process_time() - start


def measure_peak_memory(run: Callable[[], None], switch: Switch) -> float:
    """Returns the peak of the tensor memory that `run` allocates, in MiB."""
    with switch(), torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        run()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    sizes = (event.nbytes() for event in events if event.name() == "[memory]")
    return max(itertools.accumulate(sizes)) / 2**20


def compare_kernels(task: str, run: Callable, switches: dict[str, Switch], rounds: int) -> None:
    """Prints one row for each switch: the time and memory without its kernel, and the ratios."""
    variants = [nullcontext, *switches.values()]
    peaks = [measure_peak_memory(run, switch) for switch in variants]  # also the warm-up
    times = np.zeros((rounds, len(variants)))
    for round_index in range(rounds):
        for index in np.random.permutation(len(variants)):
            times[round_index, index] = measure_cpu_time(run, variants[index])
    for name, column, peak in zip(["nothing", *switches], times.T, peaks):
        milliseconds, ratio = round(1000 * np.median(column)), np.median(column / times[:, 0])
        print_row(task, name, milliseconds, f"{ratio:.3f}", round(peak), f"{peak / peaks[0]:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--imgsz", type=int, default=640, help="image side in pixels")
    parser.add_argument("--batch-size", type=int, default=4, help="images per training step")
    parser.add_argument("--rounds", type=int, default=9, help="timed steps per variant")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    batch = generate_batch(args.batch_size, args.imgsz)

    print_header("Task", "Switched off", "CPU ms", "Time ratio", "Peak MiB", "Memory ratio")
    unpack = partial(patch.object, unit.PackedConvUnit, "forward", ConvUnit.forward)
    no_winograd = partial(patch.object, winograd, "_IS_AVX2", False)
    switches = {"Winograd convolution": no_winograd, "That and packed convolution": unpack}
    for scale, rounds in (("n", 4 * args.rounds), ("m", args.rounds)):
        call = build_prediction_call(f"yolov10_{scale}_coco", generate_batch(1, args.imgsz))
        compare_kernels(f"Prediction, {scale.upper()}", call, switches, rounds)
    step = build_training_step("yolov10_n_coco", batch)
    switches = {"BatchNorm and SiLU": disable_kernel(norm_act), "Winograd convolution": no_winograd}
    compare_kernels("Training", step, switches, args.rounds)
    if not has_cpu_bf16():
        print("The depthwise kernel runs in bf16 only, which this CPU lacks.")
        return
    step = build_training_step("yolov10_n_coco", batch, use_bf16=True)
    compare_kernels(
        "Training, bf16", step, {"Depthwise gradient": disable_kernel(depthwise)}, args.rounds
    )


if __name__ == "__main__":
    main()
