"""Measures adding classes, joining datasets and continuing a run, for N in 15 epochs at 320 px.

    python benchmarks/next_round.py DATA yolov10n.pt --work-dir DIRECTORY [PART ...]

DATA holds the datasets of suite.py. Finished runs in DIRECTORY are reused.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

from harness import TOOLS, measure_wall_time, print_header, print_row, run_parts
from suite import SETS, write_set

from yolov10_runtime import YOLOv10Inferencer
from yolov10_runtime.media.images import read_image


class Benchmark:
    """Each `run_*` method is one part."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.directory = args, args.work_dir.absolute()

    def get_data(self, name: str) -> Path:
        """Returns the data.yaml of a suite set, which is written on first use."""
        file = self.directory / "data" / name / "data.yaml"
        return file if file.is_file() else write_set(name, self.args.data, file.parent)

    def train(self, run: str, weights: Path, names: list[str], *flags: str) -> Path:
        """Trains on the suite sets `names` unless `run` has finished, and returns its best.pth."""
        directory = self.directory / run
        if not (directory / "history.csv").is_file():
            arguments = ["yolov10_n_finetune", "--weights", weights, "--work-dir", directory]
            arguments += [f"--data={self.get_data(name)}" for name in names]
            arguments += ["--imgsz=320", "--epochs=15", "--resume", *flags]
            measure_wall_time([TOOLS / "train.py", *arguments])
        return directory / "best.pth"

    def score(self, weights: Path, name: str, split: str | None = None) -> str:
        """Returns the AP in points on a suite set's last split, or on the COCO sample at 640."""
        if name == "coco":
            flags = ["--data", self.args.data / "coco", "--imgsz=640"]
        else:
            flags = ["--data", self.get_data(name), "--split", split or SETS[name][1][-1]]
        flags += ["--work-dir", self.directory / "test"]
        flags += ["--cfg-options", "default_hooks.report.plots=False"]
        measure_wall_time([TOOLS / "test.py", weights, *flags])
        metrics = json.loads((self.directory / "test/metrics.json").read_text())
        return f"{100 * metrics['coco/bbox_mAP']:.2f}"

    def run_keep(self) -> None:
        """Adds raccoon to the weights, and pockets to that; times the default call at 640 px."""
        models, names = [self.args.weights], ["raccoon", "pockets"]
        for name in names:
            models.append(self.train(f"keep_{name}", models[-1], [name], "--keep-classes"))
        print_header("Added", "COCO", *names, "Time ratio")
        ratios = measure_time_ratios(models, self.args.data / "coco/val2017")
        for index, (weights, ratio) in enumerate(zip(models, ratios)):
            scores = [self.score(weights, name) for name in ("coco", *names[:index])]
            print_row(", ".join(names[:index]), *scores, *[""] * (len(names) - index), ratio)

    def run_join(self) -> None:
        """Trains raccoon and pockets together, and each alone."""
        names = ["raccoon", "pockets"]
        joined = self.train("joined", self.args.weights, names)
        print_header("Set", "Together", "Alone")
        for name in names:
            alone = self.train(name, self.args.weights, [name])
            print_row(name, self.score(joined, name), self.score(alone, name))

    def run_continue(self) -> None:
        """Trains three more epochs from each set's best.pth; scores the validation split."""
        print_header("Set", "Start", "Last epoch", "best.pth")
        for name in self.args.sets:
            start = self.train(name, self.args.weights, [name])
            best = self.train(f"continued_{name}", start, [name], "--epochs=3")
            checkpoints = (start, best.with_name("epoch_3.pth"), best)
            print_row(name, *(self.score(weights, name, "val") for weights in checkpoints))


def measure_time_ratios(models: list[Path], directory: Path) -> list[float]:
    """Returns each model's median time per image over the first one's, in alternation."""
    inferencers = [YOLOv10Inferencer(weights, "openvino", imgsz=640) for weights in models]
    rows = []
    for path in sorted(directory.glob("*.jpg")):
        image, seconds = read_image(path)[0], []
        for inferencer in inferencers:
            start = time.perf_counter()
            inferencer(image)
            seconds.append(time.perf_counter() - start)
        rows.append([value / seconds[0] for value in seconds])
    return list(map(statistics.median, zip(*rows)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS), help="to continue")
    run_parts(parser, Benchmark)


if __name__ == "__main__":
    main()
