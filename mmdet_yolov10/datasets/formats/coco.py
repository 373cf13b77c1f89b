"""COCO JSON, as COCO, Roboflow, CVAT and Label Studio write it."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import hotcoco
import numpy as np

from yolov10_runtime.errors import DataError, format_truncated_list
from yolov10_runtime.geometry.bitmaps import compress_rle

from ..annotations import (
    DIFFICULT_AREA,
    ROTATED_BOXES,
    AnnotationTable,
    AnnotationTableBuilder,
    compute_bounds,
    join_polygons,
    rotate_points,
    validate_box_count,
)
from ..cache import get_file_stamp, load_cached_table, memoize_in_index
from .split_names import list_visible_entries, parse_split_name
from .text import PARSE_ERRORS, describe_parse_error, read_json, read_text
from .unsupported import detect_file_format

_OTHER_TASKS = re.compile(r"captions|person_keypoints|image_info|panoptic|stuff|labels_")
_TRUE_VALUES = (1, "1", "true", "True")


@dataclass(frozen=True)
class CocoSplit:
    """One COCO JSON file, and optionally the directory of its images."""

    file: Path
    image_directory: Path | None = None  # searched for if None

    def __str__(self) -> str:
        return str(self.file)

    @property
    def label_files(self) -> tuple[Path, ...]:
        """The files that this split reads."""
        return (self.file,)

    @memoize_in_index
    def parse(self) -> AnnotationTable:
        """Return `parse_coco(file)`, from the cache if the file is unchanged."""
        return load_cached_table(
            self.file, [get_file_stamp(self.file)], lambda: parse_coco(self.file)
        )

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of their category ids."""
        return self.parse().classes

    @memoize_in_index
    def read(self) -> AnnotationTable:
        """Return the unvalidated annotations, with the image paths resolved."""
        table = self.parse()
        names = [table.get_path(index) for index in range(len(table))]
        paths = [os.fsencode(path) for path in _locate_images(self, names)]
        return replace(table, paths=np.array(paths))

    def describe_box(self, table: AnnotationTable, box_index: int) -> str:
        """Return the file, annotation number and image of a box of `table`, for messages."""
        image_path = table.get_path(table.image_indices[box_index])
        return f"{self.file}, annotation {table.source_positions[box_index]} (on {image_path})"


def _is_coco_file(path: Path) -> bool:
    """Distinguish COCO label files from other JSON without parsing them."""
    if path.suffix.lower() != ".json" or _OTHER_TASKS.match(path.name) or not path.is_file():
        return False
    if path.stat().st_size > 50_000_000:
        return True
    text = read_text(path, errors="replace")
    if '"imagePath"' in text or detect_file_format(text):  # LabelMe, or an unsupported format
        return False
    has_coco_name = (
        re.search("instances|annotation|coco", path.name)
        or parse_split_name(path.stem) == path.stem
    )
    return bool(has_coco_name) or '"images"' in text or '"annotations"' in text


def _infer_split_name(file: Path, root: Path) -> str | None:
    """Return the split that a file's name or its directories below `root` name, or None."""
    directories = file.relative_to(root).parts[:-1]
    return next(filter(None, map(parse_split_name, (file.stem, *directories))), None)


def find_coco_files(root: Path) -> dict[str, list[Path]]:
    """Return the COCO files under `root` by split name; '' for those that name no split."""
    directories = [root]
    for entry in list_visible_entries(root):
        if entry.is_dir() and (
            parse_split_name(entry.name) or re.search("ann|coco|label", entry.name.lower())
        ):
            directories += [entry, entry / "annotations"]
    files_by_split: dict[str, list[Path]] = {}
    for directory in directories:
        for file in sorted(directory.glob("[!.]*.[jJ][sS][oO][nN]")):
            if _is_coco_file(file):
                files_by_split.setdefault(_infer_split_name(file, root) or "", []).append(file)
    return files_by_split


def find_sibling_files(file: Path) -> dict[str, list[Path]]:
    """Return, by split name, `file` and the files whose paths differ only in the split name."""
    root = file.parent if parse_split_name(file.stem) else file.parent.parent
    file_split = _infer_split_name(file, root)
    if file_split is None:
        return {"": [file]}

    def get_path_pattern(path: Path) -> str:
        return re.sub(
            r"[A-Za-z]+", lambda word: "*" if parse_split_name(word[0]) else word[0], str(path)
        )

    pattern = get_path_pattern(file)
    siblings = {
        split: matches
        for split, paths in find_coco_files(root).items()
        if split != file_split and (matches := [p for p in paths if get_path_pattern(p) == pattern])
    }
    # Without siblings, a directory name such as my_test_project does not identify a split.
    is_named = parse_split_name(file.stem) or re.fullmatch(r"[A-Za-z]+\d*", file.parent.name)
    return {**siblings, (file_split if siblings or is_named else ""): [file]}


def _normalize_id(value: Any) -> Any:
    """Normalize an id so that 1, 1.0 and "1" compare equal."""
    if isinstance(value, str):
        return int(value) if value.isascii() and value.isdigit() else value
    if not isinstance(value, int | float):
        raise TypeError(f"{value!r} is not an id")
    return value


def _index_by_id(entries: list, kind: str, file: Path) -> dict[Any, int]:
    """Map each entry's id to its index. Raises DataError for a duplicate id."""
    ids = [_normalize_id(entry["id"]) for entry in entries]
    if duplicate_ids := [key for key, count in Counter(ids).items() if count > 1]:
        raise DataError(
            f"{file}: several {kind} share the id {format_truncated_list(duplicate_ids)}, so their "
            "boxes are ambiguous. Were two files merged without renumbering?"
        )
    return {key: position for position, key in enumerate(ids)}


def _parse_categories(content: dict, file: Path) -> tuple[list[str], dict[Any, int]]:
    """Return the class names in id order, and the label of each category id."""
    categories = content["categories"]
    _index_by_id(categories, "categories", file)
    for category in categories:
        if isinstance(category["name"], dict | list | None) or not str(category["name"]).strip():
            raise DataError(f"{file}: the category with id {category['id']} has no name.")
    parents = {category.get("supercategory") for category in categories}
    entries = (entry for entry in content["annotations"] if isinstance(entry, dict))
    used_ids = {str(entry.get("category_id")) for entry in entries}

    def is_placeholder(category: dict) -> bool:  # Roboflow lists the dataset's name as category 0
        is_root = category.get("supercategory") == "none" and category["name"] in parents
        return is_root and str(category["id"]) not in used_ids

    names = {
        _normalize_id(category["id"]): str(category["name"]).strip()
        for category in categories
        if not is_placeholder(category)
    }
    order = sorted(names, key=lambda key: (isinstance(key, str), key))
    return [names[key] for key in order], {key: label for label, key in enumerate(order)}


def read_coco(file: Path) -> dict[str, Any]:
    """Read a COCO JSON file.

    Returns:
        Its content, in which `images`, `categories` and `annotations` are lists. The last is
        empty for a file without ground truth.

    Raises:
        DataError: The file is not valid JSON, or lacks one of those lists.
    """
    content, sections = read_json(file), ("images", "categories", "annotations")
    if isinstance(content, dict):
        content.setdefault("annotations", [])
        if all(isinstance(content.get(name), list) for name in sections):
            return content
    raise DataError(f"{file} is not COCO JSON: it needs the lists {', '.join(sections)}.")


def read_category_names(file: str) -> list[str]:
    """Return a COCO file's category names, in the file's order."""
    return [category["name"] for category in read_coco(Path(file))["categories"]]


def _parse_bbox(entry: dict) -> tuple[list[float], float]:
    """Return an annotation's bbox as x1, y1, x2, y2, and its area."""
    x, y, width, height = map(float, entry["bbox"])
    return [x, y, x + width, y + height], width * height


def group_instances(content: dict[str, Any], category_ids: Sequence) -> dict[Any, list[dict]]:
    """Group annotations by image as pycocotools reads them, without any tool's conventions.

    Args:
        content: The result of `read_coco`.
        category_ids: The category id of each label. Other categories are dropped.

    Returns:
        By image id, mmdet's `instances`: `bbox` (x1, y1, x2, y2 in pixels), `bbox_label`,
        `ignore_flag`, `area` and `mask`.
    """
    table = {category_id: label for label, category_id in enumerate(category_ids)}
    instances: dict[Any, list[dict]] = {image["id"]: [] for image in content["images"]}
    for entry in content["annotations"]:
        if (label := table.get(entry["category_id"])) is not None:
            box, box_area = _parse_bbox(entry)
            is_crowd, area = entry.get("iscrowd", 0), entry.get("area", box_area)
            instance = dict(bbox=box, bbox_label=label, ignore_flag=is_crowd, area=area)
            instance["mask"] = entry.get("segmentation")
            instances[entry["image_id"]].append(instance)
    return instances


def parse_coco(file: Path) -> AnnotationTable:
    """Parse a COCO file for training, applying the conventions of labelling tools.

    Returns:
        Unvalidated annotations in pixels, whose `paths` are the file's `file_name` values.
        Malformed annotations are in `skipped_items`.

    Raises:
        DataError: The file has no annotations, or its images or categories are invalid.
    """
    content = read_coco(file)
    if not content["annotations"]:
        raise DataError(f"{file} has no annotations. Was it saved before labelling?")
    try:
        classes, labels_by_id = _parse_categories(content, file)
        images = content["images"]
        image_indices_by_id = _index_by_id(images, "images", file)
        names = [image["file_name"].replace("\\", "/") for image in images]
        sides = [[round(float(i.get(side) or 0)) for side in ("height", "width")] for i in images]
        shapes = np.array(sides, np.int64)
    except DataError:
        raise
    except PARSE_ERRORS as error:
        raise DataError(
            f"{file}: an image or a category is {describe_parse_error(error)}."
        ) from None

    builder, has_rotated_boxes = AnnotationTableBuilder(), False
    # Some converters set iscrowd on every mask. A file of only crowd regions would be useless.
    is_all_masks = all(_is_mask(entry) and entry.get("iscrowd") for entry in content["annotations"])
    for position, entry in enumerate(content["annotations"], 1):
        location = f"{file}, annotation {position}"
        image = None
        try:
            image = image_indices_by_id.get(_normalize_id(entry["image_id"]))
            category = _normalize_id(entry["category_id"])
            if image is None:
                builder.skipped_items.append(
                    ("box", f"{location}: no image has id {entry['image_id']}")
                )
                continue
            if category in labels_by_id:
                _add_annotation(
                    builder, entry, image, labels_by_id[category], position, is_all_masks
                )
                has_rotated_boxes |= bool(_get_rotation(entry) % 90)
                continue
        except PARSE_ERRORS as error:
            image_suffix = "" if image is None else f" (on {names[image]})"
            builder.skipped_items.append(
                ("box", f"{location}{image_suffix}: {describe_parse_error(error)}")
            )
            continue
        raise DataError(f"{location}: category_id {category} is not among the file's categories.")
    if has_rotated_boxes:
        builder.notes.append((ROTATED_BOXES, str(file)))
    table = builder.build(classes, names, _get_image_ids(images), shapes)
    table.category_ids = list(labels_by_id)
    counts = np.bincount(table.image_indices, minlength=1)
    if names:
        validate_box_count(int(counts.max()), f"{file}: {names[counts.argmax()]}")
    return table


def _get_image_ids(images: list[dict]) -> list:
    """Return the image ids, as strings unless all fit int64."""
    ids = [image["id"] for image in images]
    fits_int64 = all(isinstance(key, int) and abs(key) < 2**63 for key in ids)
    return ids if fits_int64 else [str(key) for key in ids]


def _get_rotation(entry: dict) -> float:
    """Return the degrees by which CVAT has rotated the bbox."""
    attributes = entry.get("attributes")
    if not isinstance(attributes, dict) or entry.get("segmentation"):
        return 0
    return degrees if isinstance(degrees := attributes.get("rotation"), int | float) else 0


def _is_mask(entry: Any) -> bool:
    """Return whether an annotation has a run-length mask."""
    return isinstance(entry, dict) and isinstance(entry.get("segmentation"), dict)


def _add_annotation(
    builder: AnnotationTableBuilder,
    entry: dict,
    image_index: int,
    label: int,
    position: int,
    is_all_masks: bool,
) -> None:
    """Add one annotation, applying CVAT's rotation and crowd conventions and `ignore`."""
    attributes = entry.get("attributes")  # CVAT's
    polygons = entry.get("segmentation")
    if not isinstance(polygons, list) or not polygons:  # absent, or a run-length mask
        polygons = []
    polygon = join_polygons(polygons if all(isinstance(p, list) for p in polygons) else [polygons])
    encoded_masks = [dict(coco=entry["segmentation"])] if _is_mask(entry) else []
    if encoded_masks and not entry.get("bbox"):
        x, y, width, height = hotcoco.mask.to_bbox(compress_rle(entry["segmentation"])).tolist()
        box = [x, y, x + width, y + height]
    elif entry.get("bbox") or not polygon:
        box, _ = _parse_bbox(entry)
        if (degrees := _get_rotation(entry)) and box[2] > box[0] and box[3] > box[1]:
            corners = rotate_points(box, degrees)
            box, polygon = compute_bounds(corners), join_polygons([corners.ravel().tolist()])
    else:
        points = np.reshape(polygon, (-1, 2))
        box = [*np.nanmin(points, 0), *np.nanmax(points, 0)]
    is_crowd, area = entry.get("iscrowd") in _TRUE_VALUES, float(entry.get("area") or np.nan)
    if is_crowd and _is_mask(entry) and (is_all_masks or isinstance(attributes, dict)):
        # CVAT writes iscrowd=1 for every run-length mask.
        is_crowd = isinstance(attributes, dict) and attributes.get("is_crowd") in _TRUE_VALUES
    if not is_crowd and entry.get("ignore") in _TRUE_VALUES:
        is_crowd, area = True, DIFFICULT_AREA
    builder.add_box(image_index, label, box, position, polygon, is_crowd, area, encoded_masks)


def _list_image_directories(file: Path) -> list[Path]:
    """Return the directories that may contain a COCO file's images, the likeliest first."""
    subset = re.sub(r"^instances?_|_?annotations?_?|\.coco$", "", file.stem)
    split = parse_split_name(file.stem)
    directories: list[Path] = []
    for root in (file.parent, file.parent.parent):
        generic_directories = [root / name for name in ("images", "data", "JPEGImages", "")]
        split_directories = [directory / subset for directory in generic_directories if subset]
        if split:
            split_directories += [
                entry
                for parent in generic_directories
                for entry in sorted(parent.glob("*/"))
                if parse_split_name(entry.name) == split
            ]
        directories += [
            *(parent / inner for parent in split_directories for inner in ("", "images", "data")),
            *generic_directories,
        ]
    return [directory for directory in dict.fromkeys(directories) if directory.is_dir()]


def _parse_url_path(name: str) -> str:
    """Extract the path from Label Studio's /data/local-files/?d=a%5C0.jpg, or a signed URL."""
    return unquote(name.rpartition("?d=")[2].partition("?")[0]).replace("\\", "/")


def _locate_images(split: CocoSplit, names: list[str]) -> list[str]:
    """Resolve `names` with the directory and path conversion that match the most files."""
    directories = (
        [split.image_directory] if split.image_directory else _list_image_directories(split.file)
    )
    # Label Studio and custom converters store paths from another machine.
    depths = [*range(12), -1]  # leading directories to drop; -1 drops all
    spellings = (
        [convert(name).split("/", depth)[-1] for name in names]
        for depth in depths
        for convert in (str, _parse_url_path)
    )
    distinct_spellings = (paths for paths in spellings if len(set(paths)) == len(set(names)))
    step, best_count = max(len(names) // 50, 1), 0
    for directory, paths in ((d, paths) for paths in distinct_spellings for d in directories):
        count = sum(os.path.isfile(os.path.join(directory, path)) for path in paths[::step])
        if count > best_count:
            best_count, best_directory, best_paths = count, directory, paths
        if best_count == len(paths[::step]):
            break
    if not best_count:
        raise DataError(
            f"{split} lists images such as {format_truncated_list(names, 2)}, which are in none of "
            f"{format_truncated_list(directories, 4)}."
        )
    return [os.path.join(best_directory, path) for path in best_paths]
