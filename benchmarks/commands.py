"""Times whole commands, process startup included, against their Ultralytics equivalents.

python benchmarks/commands.py --data COCO --weights yolov10n.pt --fine-tune data.yaml [PART]
"""

import argparse
import shutil
import statistics
import tempfile
from pathlib import Path

from harness import TOOLS, build_ultralytics_command, measure_wall_time, print_header, print_row
from materials import repeat_coco


def time_commands(rounds: int, *commands: list) -> list[float]:
    """Returns each command's median wall time in seconds, running them in alternation."""
    times = [[measure_wall_time(command) for command in commands] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times)]


def print_comparison(name: str, plugin_seconds: float, ultralytics_seconds: float) -> None:
    print_row(name, plugin_seconds, ultralytics_seconds, ultralytics_seconds / plugin_seconds)


def benchmark_startup(args: argparse.Namespace, directory: Path) -> None:
    image, export = sorted(args.data.glob("train2017/*.jpg"))[7], directory / "model.onnx"
    export_flags = ["--format=onnx", "--dynamic", "--out", export]
    measure_wall_time([TOOLS / "export.py", args.weights, *export_flags])
    flags = [image, "--out-dir", directory]
    commands = [[TOOLS / "predict.py", weights, *flags] for weights in (args.weights, export)]
    options = dict(nms=False, save=True, project=str(directory))
    code = f"YOLO({str(args.weights)!r}).predict({str(image)!r}, **{options})"
    commands += [build_ultralytics_command(code), [TOOLS / "train.py", "--help"]]
    time_commands(1, *commands)  # fills the caches
    cached_time, export_time, ultralytics_time, help_time = time_commands(5, *commands)
    print_comparison("One image, from a cached graph", cached_time, ultralytics_time)
    print_comparison("One image, from an ONNX export", export_time, ultralytics_time)
    print_row("`--help`", help_time, "", "")


def benchmark_fine_tuning(args: argparse.Namespace, directory: Path) -> None:
    # Ultralytics writes caches beside the data.
    data = shutil.copytree(args.fine_tune.parent, directory / "data", copy_function=shutil.copyfile)
    data = data / args.fine_tune.name
    flags = ["--data", data, "--weights", args.weights, "--work-dir", directory / "plugin"]
    plugin = [TOOLS / "train.py", "yolov10_n_finetune", *flags, "--epochs=3", "--imgsz=320"]
    options = dict(
        data=str(data), epochs=3, imgsz=320, nms=False, device="cpu", project=str(directory)
    )
    ultralytics = build_ultralytics_command(f"YOLO({str(args.weights)!r}).train(**{options})")
    times = time_commands(args.rounds, plugin, ultralytics)
    print_comparison("Fine-tuning, 3 epochs at 320", *times)


def benchmark_scoring(args: argparse.Namespace, directory: Path) -> None:
    data = repeat_coco(args.data, directory / "coco", train=8, val=1000)
    labels = data.parent / "annotations/instances_val2017.json"
    plugin = [TOOLS / "test.py", args.weights, "--data", labels, "--work-dir", directory]
    options = dict(data=str(data), nms=False, save_json=True, device="cpu", project=str(directory))
    ultralytics = build_ultralytics_command(f"YOLO({str(args.weights)!r}).val(**{options})")
    commands = plugin, [*plugin, "--amp"], ultralytics
    fp32_time, amp_time, ultralytics_time = time_commands(args.rounds, *commands)
    print_comparison("`test.py`, 1,000 images", fp32_time, ultralytics_time)
    print_comparison("The same with `--amp`", amp_time, ultralytics_time)


def benchmark_other_commands(args: argparse.Namespace, directory: Path) -> None:
    """Times N on a small dataset, then ten times the parameters (L) and the images."""
    import torch
    from mmengine.config import Config

    from mmdet_yolov10 import config_path
    from mmdet_yolov10.models.build import build_model
    from mmdet_yolov10.weights import convert_to_official

    large_model = build_model(Config.fromfile(config_path("yolov10_l_coco")).model)
    torch.save(convert_to_official(large_model.state_dict()), directory / "large.pt")
    for size, weights, images in (
        ("small", args.weights, 200),
        ("large", directory / "large.pt", 2000),
    ):
        data = repeat_coco(args.data, directory / size, train=images, val=images // 10)
        output_directory = directory / f"{size}_results"
        for name, *flags in (
            ("check_data", data, "--work-dir", output_directory),
            ("export", weights, "--format=onnx", "--out", output_directory / "model.onnx"),
            ("convert", weights, output_directory / "model.pth"),
            ("analyze", "alignment", args.weights, "--data", data, "--work-dir", output_directory),
        ):
            seconds = measure_wall_time([TOOLS / f"{name}.py", *flags])
            print_row(f"`{name}.py`, {size}", seconds, "", "")


def main() -> None:
    parts = dict(
        start=benchmark_startup,
        fine_tuning=benchmark_fine_tuning,
        scoring=benchmark_scoring,
        others=benchmark_other_commands,
    )
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--data", type=Path, required=True, help="a directory in COCO's layout")
    parser.add_argument("--weights", type=Path, required=True)
    parser.add_argument("--fine-tune", type=Path, help="the data.yaml to fine-tune on")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print_header("Command", "Plugin, s", "Ultralytics, s", "Ratio")
    for name in args.parts:
        with tempfile.TemporaryDirectory() as temporary:
            weights = Path(shutil.copy(args.weights, temporary))  # Ultralytics writes beside it
            parts[name](argparse.Namespace(**dict(vars(args), weights=weights)), Path(temporary))


if __name__ == "__main__":
    main()
