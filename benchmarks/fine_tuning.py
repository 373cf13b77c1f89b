"""Trains N on a suite of small datasets, with this plugin and Ultralytics at their defaults.

    python benchmarks/fine_tuning.py DATA yolov10n.pt
    python benchmarks/fine_tuning.py DATA --from-scratch --sets bccd --seeds 0

DATA holds the datasets of suite.py. Each run's best checkpoint is scored by
tools/test.py, without NMS and with it. Unknown flags go to tools/train.py.
"""

import argparse
import json
import shutil
import statistics
import tempfile
from itertools import product
from pathlib import Path

from harness import TOOLS, build_ultralytics_command, measure_wall_time, print_header, print_row
from suite import SETS, write_set


def build_train_command(
    args: argparse.Namespace, implementation: str, data: Path, seed: int, run_directory: Path
) -> list:
    """Returns the Python arguments that train into `run_directory`."""
    epochs, imgsz = (args.epochs or 45, 256) if args.from_scratch else (args.epochs or 15, 320)
    if implementation == "ultralytics":
        options = dict(data=str(data), epochs=epochs, imgsz=imgsz, batch=16, seed=seed, nms=False)
        options |= dict(device="cpu", project=str(run_directory.parent), name=run_directory.name)
        if args.from_scratch:
            options |= dict(optimizer="SGD", nbs=16, pretrained=False)
        initial_model = (
            "yolov10n.yaml"
            if args.from_scratch
            else shutil.copy(args.weights, run_directory.parent)
        )
        return build_ultralytics_command(f"YOLO({initial_model!r}).train(**{options})")
    flags = ["--data", data, "--epochs", epochs, "--imgsz", imgsz, "--batch-size", 16]
    flags += ["--seed", seed, "--work-dir", run_directory]
    if args.from_scratch:
        option = "default_hooks.accumulation.nominal_batch_size=16"
        flags = ["yolov10_n_coco", *flags, "--cfg-options", option]
    else:
        flags = ["yolov10_n_finetune", *flags, "--weights", args.weights.absolute()]
    if implementation == "baseline":
        setup = f"import sys; sys.path.insert(0, {str(args.baseline.absolute())!r})"
        code = f"{setup}; import runpy; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
        return ["-c", code, args.baseline / "tools/train.py", *flags]
    emulated = [Path(__file__).with_name("emulated_bf16.py"), "train"]
    return [*(emulated if args.emulate_bf16 else [TOOLS / "train.py"]), *flags, *args.train_flags]


def measure_test_ap(
    checkpoint: Path, data: Path, split: str, branch: str, directory: Path
) -> float:
    flags = ["--data", data, "--split", split, "--work-dir", directory, "--cfg-options"]
    flags += [f"model.test_cfg.branch={branch}", "default_hooks.report.plots=False"]
    measure_wall_time([TOOLS / "test.py", checkpoint, *flags])
    return 100 * json.loads((directory / "metrics.json").read_text())["coco/bbox_mAP"]


def measure_run(
    args: argparse.Namespace, directory: Path, name: str, seed: int, implementation: str
) -> list[float]:
    """Returns the AP in points without and with NMS, and the training time in seconds."""
    data = directory / name / "data.yaml"
    run_directory = directory / f"{implementation}_{name}_{seed}"
    if not data.is_file():
        write_set(name, args.data, data.parent)
    if not (result := run_directory / "result.json").is_file():
        seconds = measure_wall_time(
            build_train_command(args, implementation, data, seed, run_directory)
        )
        best = run_directory / (
            "weights/best.pt" if implementation == "ultralytics" else "best.pth"
        )
        split = SETS[name][1][-1]
        scores = [
            measure_test_ap(best, data, split, branch, run_directory / branch)
            for branch in ("one2one", "one2many")
        ]
        result.write_text(json.dumps([*scores, seconds]))
    return json.loads(result.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path)
    add("weights", type=Path, nargs="?")
    add("--from-scratch", action="store_true", help="the COCO recipe, 45 epochs at 256 px")
    add("--sets", nargs="+", choices=SETS, default=list(SETS))
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--epochs", type=int)
    implementations = ["plugin", "ultralytics"]
    add("--sides", nargs="+", choices=[*implementations, "baseline"], default=implementations)
    add("--baseline", type=Path, help="for --sides baseline: a checkout of another version")
    add("--keep", type=Path, help="a directory in which runs are kept and reused")
    add("--emulate-bf16", action="store_true", help="train the plugin through emulated_bf16.py")
    args, args.train_flags = parser.parse_known_args()
    if args.from_scratch == bool(args.weights) or ("baseline" in args.sides and not args.baseline):
        parser.error("give either weights or --from-scratch, and --baseline with --sides baseline")
    print_header("Set", "Seed", "Implementation", "AP", "With NMS", "Seconds")
    results: dict[tuple, list] = {}
    with tempfile.TemporaryDirectory() as temporary:
        directory = (args.keep or Path(temporary)).absolute()
        for seed, name, implementation in product(args.seeds, args.sets, args.sides):
            result = measure_run(args, directory, name, seed, implementation)
            print_row(name, seed, implementation, *result[:2], round(result[2]))
            for group in (name, "all"):
                results.setdefault((group, implementation), []).append(result)
    for name, implementation in product([*args.sets, "all"], args.sides):
        *scores, seconds = map(statistics.mean, zip(*results[name, implementation]))
        print_row(name, "mean", implementation, *scores, round(seconds))


if __name__ == "__main__":
    main()
