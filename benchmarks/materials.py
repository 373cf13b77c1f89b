"""Weights and datasets that both this plugin and Ultralytics can read."""

import json
import os
from pathlib import Path

from harness import import_ultralytics, run_in_new_process

DETECTIONS_PER_IMAGE = 6  # detections above 0.25 in an image, about what N gives on COCO


def prepare_weights(
    scale: str, weights_dir: Path, images: list[str], directory: Path
) -> tuple[Path, bool]:
    """Copies `yolov10<scale>.pt` from `weights_dir`, or generates it, into `directory`.

    Ultralytics writes beside the file. Generated weights are calibrated on the files in `images`.

    Returns:
        The new file, and whether it holds trained weights.
    """
    official, path = weights_dir / f"yolov10{scale}.pt", directory / f"yolov10{scale}.pt"
    if official.is_file():
        path.write_bytes(official.read_bytes())
    else:
        run_in_new_process(_write_seeded_weights, scale, images, path)
        run_in_new_process(_repack_for_ultralytics, scale, path)
    return path, official.is_file()


def _write_seeded_weights(scale: str, images: list[str], path: Path) -> None:
    """Writes random weights with a realistic detection count, on which the run time depends."""
    import torch
    from mmengine.config import Config

    from mmdet_yolov10 import config_path
    from mmdet_yolov10.models.build import build_model
    from mmdet_yolov10.weights import convert_to_official
    from yolov10_runtime.geometry.letterbox import apply_letterbox
    from yolov10_runtime.media.images import read_image

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model = build_model(Config.fromfile(config_path(f"yolov10_{scale}_coco")).model)
    pixels = [torch.from_numpy(apply_letterbox(read_image(i)[0], 640)[0]) for i in images[:8]]
    inputs = model.data_preprocessor(dict(inputs=[p.permute(2, 0, 1) for p in pixels]))["inputs"]
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    for tower, logits in zip(model.bbox_head.one2one.cls_towers, model(inputs)[1].cls_logits):
        cutoff = logits.amax(1).flatten().topk(len(inputs) * DETECTIONS_PER_IMAGE // 3).values[-1]
        tower[-1].bias += torch.logit(torch.tensor(0.25)) - cutoff
    torch.save(convert_to_official(model.state_dict()), path)


def _repack_for_ultralytics(scale: str, path: Path) -> None:
    ultralytics = import_ultralytics()
    import torch

    model = ultralytics.YOLO(f"yolov10{scale}.yaml")
    model.model.load_state_dict(torch.load(path))
    model.save(path)


def repeat_coco(source: Path, directory: Path, only: str | None = None, **counts: int) -> Path:
    """Builds a larger dataset from repeated symlinks, with both COCO JSON and YOLO labels.

    Args:
        source: A directory in COCO's layout.
        directory: The new dataset's root. The JSON files go to its `annotations/`.
        only: The split of `source` that every split repeats, instead of its namesake.
        **counts: The image count of each split; `val` is required.

    Returns:
        The path of the `data.yaml`.
    """
    (directory / "annotations").mkdir(parents=True)
    for split, count in counts.items():
        content = json.loads(
            (source / f"annotations/instances_{only or split}2017.json").read_bytes()
        )
        categories = sorted(content["categories"], key=lambda category: category["id"])
        label_by_category = {category["id"]: label for label, category in enumerate(categories)}
        annotations_by_image: dict[int, list] = {}
        for entry in content["annotations"]:
            annotations_by_image.setdefault(entry["image_id"], []).append(entry)
        images, annotations = [], []
        for subdirectory in ("images", "labels"):
            (directory / subdirectory / f"{split}2017").mkdir(parents=True)
        for index in range(count):
            image, name = content["images"][index % len(content["images"])], f"{index + 1:012}"
            original = source.absolute() / f"{only or split}2017" / image["file_name"]
            os.symlink(original, directory / f"images/{split}2017/{name}.jpg")
            images.append(dict(image, id=index + 1, file_name=f"{name}.jpg"))
            entries = annotations_by_image.get(image["id"], [])
            rows = [
                _format_yolo_row(e, image, label_by_category, split)
                for e in entries
                if not e["iscrowd"]
            ]
            (directory / f"labels/{split}2017/{name}.txt").write_text("\n".join(rows))
            for entry in entries:
                annotations.append(dict(entry, id=len(annotations) + 1, image_id=index + 1))
        content.update(images=images, annotations=annotations)
        (directory / f"annotations/instances_{split}2017.json").write_text(json.dumps(content))
    # Ultralytics uses COCO's metric only for an image list of this name.
    val_paths = [f"./images/val2017/{index + 1:012}.jpg" for index in range(counts["val"])]
    (directory / "val2017.txt").write_text("\n".join(val_paths))
    names = json.dumps([category["name"] for category in categories])
    text = f"path: {directory}\ntrain: images/train2017\nval: val2017.txt\nnames: {names}\n"
    (directory / "data.yaml").write_text(text)
    return directory / "data.yaml"


def _format_yolo_row(entry: dict, image: dict, label_by_category: dict, split: str) -> str:
    x, y, width, height = entry["bbox"]
    values = [x + width / 2, y + height / 2, width, height]
    if split == "train":  # one polygon: the parts, joined at their first points
        values = [value for part in entry["segmentation"] for value in (*part, *part[:2])]
    sizes = [image["width"], image["height"]] * len(values)
    fractions = (f"{min(max(value / size, 0), 1):.6f}" for value, size in zip(values, sizes))
    return " ".join([str(label_by_category[entry["category_id"]]), *fractions])
