"""A dataset's class counts and box sizes, and sheets of labelled and of augmented samples."""

import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.registry import DATASETS, MODELS
from mmengine.config import Config
from mmengine.registry import DefaultScope

from yolov10_runtime.errors import ConfigError, DataError
from yolov10_runtime.media.drawing import build_contact_sheet, draw_thumbnail, save_image
from yolov10_runtime.media.images import read_image

from ..datasets import yolov10_collate
from ..datasets.annotations import AnnotationTable, split_polygons
from ..datasets.audit import findings
from ..datasets.audit.targets import audit_targets
from ..datasets.encoded_masks import decode_masks
from ..datasets.formats.discovery import Split, find_splits
from ..datasets.index import validate_known_classes
from ..evaluation.plots.charts import create_chart, draw_named_bars, save_table
from ..utils.config_tree import get_dataset_configs, get_tile, is_type
from ..utils.console import MAX_LINE_WIDTH
from ..utils.masks import extract_polygons
from ..weights import normalization

_SAMPLE_COUNT, _COLUMN_COUNT, _THUMBNAIL_SIZE = 12, 4, 400
_MAX_BAR_COUNT = 60
_AUDIT_EFFORT = 10


def write_data_report(cfg: Config, output_directory: Path) -> tuple[str, int]:
    """Validate a config's datasets, and write their statistics, findings and contact sheets.

    Args:
        cfg: A config whose first training dataset is a YOLOv10Dataset.
        output_directory: Receives class_counts.csv, left_out.txt, findings.txt, statistics.png,
            labelled.jpg and augmented.jpg.

    Returns:
        A summary for the console, and the number of findings that make scores unreliable.

    Raises:
        ConfigError: The training dataset has another type.
        DataError: The train or val split is invalid, or the pipeline yields no target.
    """
    train_config = get_dataset_configs(cfg, "train")[0]
    if not is_type(train_config, "YOLOv10Dataset"):
        raise ConfigError("Pass the dataset to check: its directory, data.yaml or COCO JSON file.")
    with DefaultScope.overwrite_default_scope("mmdet"):
        dataset = DATASETS.build(train_config)
        preprocessor = MODELS.build(cfg.model.data_preprocessor)
        classes = dataset.labels.classes

        def load_split(dataset_config: dict) -> AnnotationTable:
            table = DATASETS.build(dict(dataset_config, model_classes=classes)).labels
            if not train_config.get("metainfo"):
                validate_known_classes(table, f"The {dataset_config.get('split', 'val')} split")
            return table

        splits = dict(train=dataset.labels, val=load_split(get_dataset_configs(cfg, "val")[0]))
        notes = []
        data_root = None if train_config.get("ann_file") else train_config["data_root"]
        if data_root and isinstance(find_splits(data_root).get("test"), Split):
            try:
                splits["test"] = load_split(dict(train_config, split="test", test_mode=True))
            except DataError as error:  # training does not need it
                notes.append(f"The test split cannot be scored: {error}")

    counts = {
        name: np.bincount(split.labels, minlength=len(classes)) for name, split in splits.items()
    }
    rows = [
        [name, *(int(split_counts[label]) for split_counts in counts.values())]
        for label, name in enumerate(classes)
    ]
    image_row = ["(images)", *map(len, splits.values())]
    count_table = save_table(
        output_directory / "class_counts.csv", [["class", *splits], *rows, image_row]
    )
    skipped_items = dict.fromkeys(
        text for split in splits.values() for _, text in split.skipped_items
    )
    (output_directory / "left_out.txt").write_text(
        "\n".join(skipped_items), "utf-8", "backslashreplace"
    )
    notes.append(f"{len(skipped_items)} item(s) were left out; left_out.txt lists them.")

    audit = audit_targets(dataset, _AUDIT_EFFORT)
    audit.validate_targets()
    notes.append(audit.format_summary())
    imgsz = _draw_augmented(dataset, preprocessor, output_directory / "augmented.jpg")
    _draw_labelled(dataset.labels, output_directory / "labelled.jpg")
    notes.append(
        _plot_statistics(
            dataset.labels,
            counts["train"],
            imgsz,
            get_tile(cfg, "train"),
            output_directory / "statistics.png",
        )
    )
    audit_findings = findings.collect_findings(splits)
    if finding := audit.format_finding():
        audit_findings.append((finding, [classes[label] for label in audit.lost_labels]))
    sources, unread_findings = findings.describe_source_files(data_root) if data_root else ([], [])
    lines = [
        line
        for text, items in (*audit_findings, *unread_findings)
        for line in (f"{text}:", *items, "")
    ]
    (output_directory / "findings.txt").write_text("\n".join(lines), "utf-8", "backslashreplace")
    finding_lines = map(findings.format_finding, [*unread_findings, *audit_findings])
    wrapper = textwrap.TextWrapper(
        MAX_LINE_WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    paragraphs = [*sources, count_table, *notes, *finding_lines]
    return "\n".join(map(wrapper.fill, "\n".join(paragraphs).splitlines())), len(audit_findings)


def _plot_statistics(
    table: AnnotationTable, counts: np.ndarray, imgsz: int, tile: int | None, path: Path
) -> str:
    """Plot the class counts and box sizes, and return one line about the sizes."""
    scales = imgsz / (tile or table.shapes.max(1)[table.image_indices, None])
    sizes = ((table.boxes[:, 2:] - table.boxes[:, :2]) * scales).clip(1, imgsz)
    plotted_labels = np.argsort(-counts, kind="stable")[:_MAX_BAR_COUNT]
    with create_chart(path, 12, max(4.5, 1 + 0.18 * len(plotted_labels)), columns=2) as (
        by_class,
        by_size,
    ):
        draw_named_bars(
            by_class,
            [table.classes[i] for i in plotted_labels],
            list(counts[plotted_labels]),
            "training boxes",
        )
        by_size.hist2d(*sizes.T, bins=np.geomspace(1, imgsz, 40), cmin=1)
        by_size.set(xscale="log", yscale="log", xlabel="width", ylabel="height", box_aspect=1)
        by_size.set_title(f"Box sizes in pixels, at imgsz {imgsz}")
    width, height = np.median(sizes, 0)
    tiny_fraction = (sizes.min(1) < 8).mean()
    median = f"{width:.0f}x{height:.0f}"
    return f"At imgsz {imgsz} the median box is {median}; {tiny_fraction:.0%} are under 8 px."


def _draw_labelled(table: AnnotationTable, path: Path) -> None:
    """Save a contact sheet of random training images with their boxes and masks."""
    thumbnails, captions = [], []
    indices = np.random.default_rng(0).permutation(len(table))[:_SAMPLE_COUNT]
    table, _ = decode_masks(table, np.isin(table.image_indices, indices) & ~table.is_crowd)
    for index in indices:
        image, shape = read_image(table.get_path(index), _THUMBNAIL_SIZE)
        rows = table.get_box_indices(index)
        captions.append(f"{Path(table.get_path(index)).name}: {len(table.boxes[rows])} box(es)")
        polygons = [split_polygons(table.polygon_points[a:b]) for a, b in table.polygon_spans[rows]]
        objects = (table.boxes[rows], table.labels[rows], table.classes, None, polygons)
        thumbnails.append(draw_thumbnail(image, shape, _THUMBNAIL_SIZE, *objects))
    save_image(path, build_contact_sheet(thumbnails, _COLUMN_COUNT, captions))


def _draw_augmented(dataset: Any, preprocessor: Any, path: Path) -> int:
    """Save a contact sheet of the network's training inputs, and return their long side."""
    np.random.seed(0)
    torch.manual_seed(0)
    # The first samples only fill the mosaic buffer.
    samples = [dataset[i] for i in np.random.randint(len(dataset), size=4 * _SAMPLE_COUNT).tolist()]
    batch = preprocessor(yolov10_collate(samples[-_SAMPLE_COUNT:]), training=True)
    statistics, thumbnails, captions = normalization.get_normalization(preprocessor), [], []
    for image, sample in zip(batch["inputs"], batch["data_samples"]):
        pixels = (image.permute(1, 2, 0).numpy() * statistics["std"] + statistics["mean"]).clip(
            0, 255
        )
        pixels = (
            (pixels[..., ::-1] if statistics["bgr_to_rgb"] else pixels).round().astype(np.uint8)
        )
        boxes, labels = sample.gt_instances.bboxes.numpy(), sample.gt_instances.labels.numpy()
        name, *other_names = (
            Path(p).name for p in sample.get("img_paths") or [sample.get("img_path", "")]
        )
        source = f"{name} + {len(other_names)} more" if other_names else name
        captions.append(f"{source}: {len(boxes)} target(s)")
        masks = sample.gt_instances.get("masks")
        polygons = [] if masks is None else extract_polygons(masks)
        objects = (boxes, labels, dataset.labels.classes, None, polygons)
        thumbnails.append(draw_thumbnail(pixels, image.shape[1:], _THUMBNAIL_SIZE, *objects))
    save_image(path, build_contact_sheet(thumbnails, _COLUMN_COUNT, captions))
    return max(batch["inputs"].shape[2:])
