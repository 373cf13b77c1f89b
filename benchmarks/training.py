"""Times training and evaluation against Ultralytics, as a whole and stage by stage.

    python benchmarks/training.py --data path/to/coco --weights-dir path/to/weights [PART ...]

Both get the same threads and no loader workers. --amp applies to the plugin only.
"""

import argparse
import json
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from harness import (
    TOOLS,
    WorkerProcess,
    build_ultralytics_command,
    import_ultralytics,
    measure_wall_time,
    print_header,
    print_row,
    run_in_new_process,
    time_in_turns,
    validate_thread_count,
)
from materials import prepare_weights, repeat_coco

RECIPES = dict(n=dict(scale=0.5), x=dict(scale=0.9, mixup=0.15, copy_paste=0.3))
WARMUP_STEPS = 3


class _StopTrainingError(Exception):
    pass


def _measure_throughput(
    train: Callable, timestamps: list[float], batch_size: int
) -> tuple[float, float]:
    """Returns images per second after the warm-up steps, and the peak memory in MB."""
    try:
        train()
    except _StopTrainingError:
        validate_thread_count()
    rate = batch_size / statistics.median(np.diff(timestamps[WARMUP_STEPS - 1 :]))
    return rate, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _record_step(timestamps: list[float], step_count: int) -> None:
    timestamps.append(time.perf_counter())
    if len(timestamps) >= WARMUP_STEPS + step_count:
        raise _StopTrainingError


def measure_plugin_training(
    data: Path, scale: str, imgsz: int, batch_size: int, step_count: int, amp: bool
) -> tuple:
    from mmdet_yolov10.cli import main
    from mmdet_yolov10.engine import YOLOv10EpochHook

    timestamps: list[float] = []
    YOLOv10EpochHook.after_train_iter = lambda *args, **kwargs: _record_step(timestamps, step_count)
    flags = [
        f"--data={data}",
        f"--imgsz={imgsz}",
        f"--batch-size={batch_size}",
        f"--work-dir={data.parent}/plugin",
    ]
    flags += ["--amp" if amp else "--no-amp", "--cfg-options", "train_dataloader.num_workers=0"]
    return _measure_throughput(
        lambda: main(["train", f"yolov10_{scale}_coco", *flags]), timestamps, batch_size
    )


def measure_ultralytics_training(
    data: Path, scale: str, imgsz: int, batch_size: int, step_count: int, is_optimized: bool
) -> tuple:
    model, timestamps = import_ultralytics().YOLO(f"yolov10{scale}.yaml"), []
    model.add_callback("on_train_batch_end", lambda trainer: _record_step(timestamps, step_count))
    options = dict(data=data, imgsz=imgsz, batch=batch_size, project=data.parent / "ultralytics")
    options |= dict(optimizer="SGD", device="cpu", workers=0, nms=False, plots=False)
    options |= dict(channels_last=is_optimized, cache=is_optimized)
    return _measure_throughput(lambda: model.train(**options), timestamps, batch_size)


def benchmark_steps(args: argparse.Namespace, directory: Path) -> None:
    data = repeat_coco(args.data, directory, train=400, val=8)
    columns = ("Plugin, images/s", "Ultralytics", "Ratio", "Plugin, peak MB", "Ultralytics")
    print_header("Scale", "imgsz", "Batch", *columns)
    for scale in args.scales:
        for imgsz, batch_size in ((320, 16), (640, 8)):
            job = (data, scale, imgsz, batch_size, args.steps)
            rate, peak = run_in_new_process(measure_plugin_training, *job, args.amp)
            results = [
                run_in_new_process(measure_ultralytics_training, *job, is_optimized)
                for is_optimized in (False, True)
            ]
            ultralytics_rates, ultralytics_peaks = zip(*results)
            rates = (rate, max(ultralytics_rates), rate / max(ultralytics_rates))
            peaks = (round(peak), round(min(ultralytics_peaks)))
            print_row(scale.upper(), imgsz, batch_size, *rates, *peaks)


def build_plugin_dataset(data: Path, scale: str, imgsz: int) -> tuple:
    from mmdet_yolov10 import load_dataset
    from mmdet_yolov10.config.resolve import apply_settings

    cfg = apply_settings(f"yolov10_{scale}_coco", imgsz=imgsz)
    return load_dataset(data, "train", cfg.train_dataloader.dataset.pipeline), cfg


def build_ultralytics_dataset(data: Path, scale: str, imgsz: int) -> object:
    import_ultralytics()
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_yolo_dataset
    from ultralytics.data.utils import check_det_dataset

    data_info = check_det_dataset(str(data))
    cfg = get_cfg(overrides=dict(imgsz=imgsz, **RECIPES[scale]))
    return build_yolo_dataset(cfg, data_info["train"], 32, data_info, mode="train")


def _build_loader_job(dataset: object, collate: Callable) -> Callable:
    import cv2
    import torch

    cv2.setNumThreads(0)
    loader = torch.utils.data.DataLoader(dataset, 32, True, collate_fn=collate, num_workers=1)

    def run(count: int) -> float:
        """Returns seconds per sample, once the worker has filled its mosaic buffer."""
        timestamps = [time.perf_counter() for _ in zip(range(8 + count), loader)]
        return (timestamps[-1] - timestamps[7]) / (32 * count)

    return run


def build_plugin_loader_job(*arguments: object) -> Callable:
    import multiprocessing

    from mmdet_yolov10.acceleration.cpu.allocator import keep_freed_memory
    from mmdet_yolov10.datasets import yolov10_collate

    multiprocessing.set_start_method("fork", force=True)
    keep_freed_memory()  # as the runner does
    return _build_loader_job(build_plugin_dataset(*arguments)[0], yolov10_collate)


def build_ultralytics_loader_job(*arguments: object) -> Callable:
    import multiprocessing

    multiprocessing.set_start_method("fork", force=True)
    dataset = build_ultralytics_dataset(*arguments)
    return _build_loader_job(dataset, dataset.collate_fn)


def benchmark_loader(args: argparse.Namespace, directory: Path) -> None:
    data = repeat_coco(
        args.data, directory, train=4000, val=8
    )  # far more than a mosaic buffer holds
    print_header("Recipe", "imgsz", "Plugin, samples/s", "Ultralytics", "Ratio")
    for scale in RECIPES:
        for imgsz in (320, 640):
            with WorkerProcess() as first, WorkerProcess() as second:
                first.start(build_plugin_loader_job, data, scale, imgsz)
                second.start(build_ultralytics_loader_job, data, scale, imgsz)
                times = [[worker.time(8)[1] for worker in (first, second)] for _ in range(3)]
            plugin, ultralytics = 1 / np.median(times, 0)
            print_row(scale.upper(), imgsz, round(plugin), round(ultralytics), plugin / ultralytics)


def _compute_statistics(samples: object) -> list[float]:
    """Returns the augmentation table's columns for (RGB image, (N, 2) box sizes) pairs."""
    import cv2

    counts, sides, rows = [], [], []
    for image, sizes in samples:
        small = np.ascontiguousarray(image[::4, ::4])
        counts.append(len(sizes))
        sides.extend(np.sqrt(sizes.prod(1)))
        hsv = cv2.cvtColor(small, cv2.COLOR_RGB2HSV)
        # Padding is the most frequent unsaturated value; colour gains change which one that is.
        padding_fraction = (
            np.bincount(hsv[..., 2][hsv[..., 1] == 0], minlength=1).max() / hsv[..., 0].size
        )
        rows.append((padding_fraction, hsv[..., 1].mean(), hsv[..., 2].mean()))
    means, deviations = np.mean(rows, 0), np.std(rows, 0)
    return [np.mean(counts), *np.percentile(sides, (10, 50, 90)), *means, *deviations[1:]]


def _sample_indices(length: int, count: int) -> list[int]:
    return (np.random.default_rng(0).permutation(count) % length).tolist()


def compute_plugin_statistics(data: Path, scale: str, count: int) -> list[float]:
    import torch

    from mmdet_yolov10.datasets import yolov10_collate
    from mmdet_yolov10.models.build import build_model

    torch.set_num_threads(1)
    dataset, cfg = build_plugin_dataset(data, scale, 640)
    preprocessor = build_model(cfg.model.data_preprocessor)

    def load_sample(index: int) -> tuple:
        batch = preprocessor(yolov10_collate([dataset[index]]), training=True)
        boxes = batch["data_samples"][0].gt_instances.bboxes.numpy()
        image = batch["inputs"][0].permute(1, 2, 0).mul(255).round().byte().numpy()
        return image, boxes[:, 2:] - boxes[:, :2]

    return _compute_statistics(map(load_sample, _sample_indices(len(dataset), count)))


def compute_ultralytics_statistics(data: Path, scale: str, count: int) -> list[float]:
    dataset = build_ultralytics_dataset(data, scale, 640)
    samples = (dataset[index] for index in _sample_indices(len(dataset), count))
    return _compute_statistics(
        (s["img"].permute(1, 2, 0).numpy(), 640 * s["bboxes"][:, 2:].numpy()) for s in samples
    )


def benchmark_augmentation(args: argparse.Namespace, directory: Path) -> None:
    data = repeat_coco(args.data, directory, train=2090, val=8)
    sizes = ("Box side, 10%", "50%", "90%")
    colors = ("Grey", "Saturation", "Value", "Std of S", "of V")
    print_header("Recipe", "Implementation", "Boxes", *sizes, *colors)
    for scale in RECIPES:  # nothing is timed, so both processes run at once
        with WorkerProcess() as first, WorkerProcess() as second:
            plugin = first.submit(compute_plugin_statistics, data, scale, args.samples)
            ultralytics = second.submit(compute_ultralytics_statistics, data, scale, args.samples)
        print_row(scale.upper(), "plugin", *plugin.result())
        print_row(scale.upper(), "ultralytics", *ultralytics.result())


def _generate_targets(data: Path, imgsz: int, crowded: bool) -> list[np.ndarray]:
    """Returns eight images' (N, 5) arrays of [x1, y1, x2, y2, class]."""
    generator = np.random.default_rng(0)
    np.random.seed(0)
    if crowded:
        corners, sizes = (
            generator.uniform(0, 0.9, (8, 1000, 2)),
            generator.uniform(0.015, 0.1, (8, 1000, 2)),
        )
        labels = generator.integers(0, 80, (8, 1000, 1))
        return list(np.concatenate([imgsz * corners, imgsz * (corners + sizes), labels], 2))
    dataset = build_plugin_dataset(data, "n", imgsz)[0]
    targets = [dataset[index]["data_samples"].gt_instances for index in range(64)][-8:]
    return [np.c_[target.bboxes, target.labels] for target in targets]


def _detach_outputs(tree: object) -> object:
    """Detaches the outputs from the network, so that only the loss is timed."""
    import torch
    from torch.utils._pytree import tree_map_only

    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().requires_grad_(), tree)


def build_plugin_loss_job(box_tables: list[np.ndarray], imgsz: int) -> Callable:
    import torch
    from mmengine.config import Config
    from mmengine.structures import InstanceData

    from mmdet_yolov10 import config_path
    from mmdet_yolov10.acceleration.cpu.allocator import keep_freed_memory
    from mmdet_yolov10.models.build import build_model

    keep_freed_memory()  # as the runner does
    model = build_model(Config.fromfile(config_path("yolov10_n_coco")).model)
    with torch.no_grad():
        outputs = model(torch.rand(8, 3, imgsz, imgsz))
    tables = [torch.tensor(box_table, dtype=torch.float32) for box_table in box_tables]
    targets = [InstanceData(bboxes=table[:, :4], labels=table[:, 4].long()) for table in tables]
    return lambda: sum(
        model.bbox_head.loss_by_feat(_detach_outputs(outputs), targets).values()
    ).backward()


def build_ultralytics_loss_job(box_tables: list[np.ndarray], imgsz: int) -> Callable:
    model = import_ultralytics().YOLO("yolov10n.yaml").model.train()
    import torch
    from ultralytics.cfg import get_cfg

    model.args = get_cfg()
    rows = torch.tensor(np.concatenate(box_tables), dtype=torch.float32)
    batch = dict(
        img=torch.rand(8, 3, imgsz, imgsz),
        batch_idx=torch.arange(8.0).repeat_interleave(torch.tensor([len(s) for s in box_tables])),
        cls=rows[:, 4:],
        bboxes=torch.cat([(rows[:, :2] + rows[:, 2:4]) / 2, rows[:, 2:4] - rows[:, :2]], 1) / imgsz,
    )
    with torch.no_grad():
        outputs = model(batch["img"])
    return lambda: model.loss(batch, _detach_outputs(outputs))[0].sum().backward()


def benchmark_loss(args: argparse.Namespace, directory: Path) -> None:
    print_header("Targets", "imgsz", "Boxes in 8 images", "Plugin, ms", "Ultralytics, ms", "Ratio")
    with WorkerProcess() as first, WorkerProcess() as second:
        for name in ("COCO mosaics", "1,000 boxes each"):
            for imgsz in (320, 640):
                box_tables = first.call(_generate_targets, args.data, imgsz, "1,000" in name)
                workers = [
                    first.start(build_plugin_loss_job, box_tables, imgsz),
                    second.start(build_ultralytics_loss_job, box_tables, imgsz),
                ]
                plugin, ultralytics = time_in_turns(workers, 3 if "1,000" in name else 9)
                times = (round(1000 * plugin), round(1000 * ultralytics), ultralytics / plugin)
                print_row(name, imgsz, sum(map(len, box_tables)), *times)


def benchmark_evaluation(args: argparse.Namespace, directory: Path) -> None:
    data = repeat_coco(args.data, directory / "coco", train=8, val=args.val_images)
    images = [str(path) for path in sorted((args.data / "train2017").glob("*.jpg"))]
    print_header("Scale", "imgsz", "Images", "Plugin, s", "Ultralytics, s", "Ratio", "Plugin AP")
    for scale in args.scales:
        weights, _ = prepare_weights(scale, args.weights_dir, images, directory)
        for imgsz in args.sizes:
            labels = data.parent / "annotations/instances_val2017.json"
            flags = ["--data", labels, "--imgsz", imgsz, "--work-dir", directory]
            flags += ["--amp"] * args.amp
            plugin = measure_wall_time(
                [TOOLS / "test.py", f"yolov10_{scale}_coco", weights, *flags]
            )
            options = dict(data=str(data), imgsz=imgsz, nms=False, save_json=True, device="cpu")
            ultralytics = measure_wall_time(
                build_ultralytics_command(
                    f"YOLO({str(weights)!r}).val(project={str(directory)!r}, **{options})"
                )
            )
            ap = 100 * json.loads((directory / "metrics.json").read_text())["coco/bbox_mAP"]
            times = (round(plugin), round(ultralytics), ultralytics / plugin)
            print_row(scale.upper(), imgsz, args.val_images, *times, f"{ap:.2f}")


def main() -> None:
    parts = dict(
        loss=benchmark_loss,
        loader=benchmark_loader,
        augmentation=benchmark_augmentation,
        steps=benchmark_steps,
        evaluation=benchmark_evaluation,
    )
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--data", type=Path, required=True, help="a directory in COCO's layout")
    parser.add_argument("--weights-dir", type=Path, default=Path("weights"))
    parser.add_argument("--scales", default="ns")
    parser.add_argument("--sizes", type=int, nargs="+", default=[320, 640], help="for evaluation")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--samples", type=int, default=10450, help="for augmentation")
    parser.add_argument("--val-images", type=int, default=5000)
    parser.add_argument("--amp", action="store_true")
    args = parser.parse_args()
    for name in args.parts:
        with tempfile.TemporaryDirectory() as temporary:
            parts[name](args, Path(temporary))


if __name__ == "__main__":
    main()
