"""The fine-tuning suite's datasets, written as YOLO text for every implementation to read."""

import json
import shutil
from collections import Counter
from pathlib import Path

from mmdet_yolov10 import load_dataset

# Each dataset's path and splits. Its last split is the one that is tested.
SETS = dict(
    bccd=("bccd/data.yaml", ("train", "val", "test")),
    pockets=("pockets", ("train", "val", "test")),
    raccoon=("raccoon", ("train", "val")),
    chess=("chess", ("train", "val")),
    carparts=("carparts", ("train", "val", "test")),
    coco8=("coco", ("train", "val")),
)


def write_set(name: str, data: Path, directory: Path) -> Path:
    """Converts the dataset `name` of SETS from below `data` to `directory`.

    coco8 is the COCO sample's images of its eight most frequent classes. These get new names, so
    that no class weights are transferred by name.

    Returns:
        The path of the `data.yaml`.
    """
    source, splits = SETS[name]
    annotations = load_dataset(data / source).labels
    classes = names = annotations.classes
    if name == "coco8":
        most_common = Counter(annotations.labels[~annotations.is_crowd].tolist()).most_common(8)
        classes, names = [classes[label] for label, _ in most_common], list("abcdefgh")
    for split in splits:
        annotations = load_dataset(data / source, split, classes=classes).labels
        annotations = annotations.take_boxes(~annotations.is_crowd)
        for subdirectory in ("images", "labels"):
            (directory / subdirectory / split).mkdir(parents=True)
        for image, (height, width) in enumerate(annotations.shapes):
            rows, path = annotations.get_box_indices(image), Path(annotations.get_path(image))
            corners = annotations.boxes[rows].reshape(-1, 2, 2) / (width, height)
            lines = [
                " ".join([str(label), *(f"{v:.6f}" for v in (*(low + high) / 2, *(high - low)))])
                for label, (low, high) in zip(annotations.labels[rows], corners)
            ]
            if lines or name != "coco8":
                shutil.copyfile(path, directory / "images" / split / path.name)
                (directory / "labels" / split / f"{path.stem}.txt").write_text("\n".join(lines))
    paths = {split: f"images/{split}" for split in splits}
    (directory / "data.yaml").write_text(json.dumps(dict(paths, path=str(directory), names=names)))
    return directory / "data.yaml"
