"""Writes predictions as a model-labelled dataset, for correction in a labelling tool."""

import os
import re
import shutil
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from ..backends.info import ModelInfo
from ..errors import OutputError
from ..media.drawing import save_image
from ..media.frame import Frame
from ..media.images import read_image
from ..media.thumbnails import THUMBNAIL_SIZE, compute_thumbnail
from ..postprocess.selection import PostprocessConfig
from ..prediction import Prediction
from .files import iter_files, write_csv
from .label_formats import DATASET_DIRECTORY_NAME, LABEL_FORMATS, Images
from .output_directory import (
    compute_source_key,
    get_output_directory,
    get_source_identity,
    iter_candidate_stems,
)
from .review_order import compute_uncertainty, rank_for_review
from .writer import get_relative_paths, get_stream_name

REVIEW_FILE_NAME = "review_order.csv"
_SUFFIXES = dict(JPEG=(".jpg", ".jpeg"), PNG=(".png",))
_MIN_BOX_SIDE = 1.0  # pixels; a thinner box is a sliver that clipping left at the border


class DatasetWriter:
    """A context manager that copies images to `out_dir/dataset`, and on exit writes their labels.

    Args:
        out_dir: the output directory.
        label_format: a key of LABEL_FORMATS.
        info: the model's metadata.
        selection: detections above its `score_thr` become labels; the others only add to the
            uncertainty. The dataset lists only its `classes`, or training would take the other
            classes' objects for background.
        files: the input files. Their copies mirror the paths below their common directory.
        vid_stride: the step between video frames; None with a live source, which never repeats.

    Raises:
        OutputError: if the directory holds anything but an unchanged dataset of the same inputs.
    """

    def __init__(
        self,
        out_dir: str | os.PathLike[str],
        label_format: str,
        info: ModelInfo,
        selection: PostprocessConfig,
        files: Sequence[str],
        vid_stride: int | None,
    ) -> None:
        self._outputs, self._format = get_output_directory(out_dir), LABEL_FORMATS[label_format]
        self.path = self._outputs.path / DATASET_DIRECTORY_NAME
        self._labels = sorted(set(selection.classes or range(len(info.classes))))
        self._classes = [info.classes[label] for label in self._labels]
        self._score_thr, self._pixel_scaling = selection.score_thr, info.pixel_scaling
        inputs = sorted(map(get_source_identity, files))
        # A digest, so that each write does not hash the whole list again.
        self._source = compute_source_key((inputs, label_format, vid_stride or time.time()))
        self._relative_paths, self._used_stems = get_relative_paths(files), set[str]()
        self._video_stems: dict[object, str] = {}
        self._images: Images = {}
        self._uncertainties, self._thumbnails = list[float](), list[np.ndarray]()
        # Files of two datasets must not mix, and a corrected label must not be replaced.
        existing = (Path(file).relative_to(self._outputs.path) for file in iter_files(self.path))
        self._outputs.validate_writable((path.as_posix() for path in existing), self._source)
        if any(not name.isprintable() for name in self._classes):
            raise OutputError(
                "A class name has a control character, which label files cannot hold."
            )

    def __enter__(self) -> "DatasetWriter":
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._images:
            return
        files = self._format.format_files(self._images, self._classes)
        for name, text in files.items():
            with self._write_atomically(name) as path:
                path.write_bytes(text.encode())
        self._write_review_order()

    def add(self, prediction: Prediction) -> None:
        """Writes one image or frame, and keeps its labels for the files that exit writes."""
        name, pixels = self._write_image(prediction.frame)
        sides = prediction.bboxes[:, 2:] - prediction.bboxes[:, :2]
        is_label = (prediction.scores > self._score_thr) & (sides >= _MIN_BOX_SIDE).all(1)
        if prediction.masks is not None:
            is_label[is_label] = [
                c.pixels.any() for c in prediction.masks.take(is_label).iter_crops()
            ]
        labels = np.searchsorted(self._labels, prediction.labels)
        self._images[name] = replace(prediction, labels=labels, frame=Frame()).take(is_label)
        self._uncertainties.append(compute_uncertainty(prediction.scores, self._score_thr))
        self._thumbnails.append(compute_thumbnail(pixels))

    def _write_atomically(self, name: str) -> AbstractContextManager[Path]:
        return self._outputs.write_atomically(f"{DATASET_DIRECTORY_NAME}/{name}", self._source)

    def _write_image(self, frame: Frame) -> tuple[str, np.ndarray]:
        """Returns the image's name below the image directory, and its pixels at any size."""
        file, pixels = frame.path or "", frame.image
        is_copied = frame.index is None and _is_portable(file)
        if pixels is None:
            size = 4 * THUMBNAIL_SIZE if is_copied else None
            pixels = read_image(file, size, pixel_scaling=self._pixel_scaling)[0]
        suffix = Path(file).suffix
        if frame.index is None:
            stem = self._allocate_stem(file)
        else:
            if frame.sequence not in self._video_stems:
                self._video_stems[frame.sequence] = self._allocate_stem(file)
            frame_name = f"{self._video_stems[frame.sequence]}_frame_{frame.index:06}.jpg"
            stem = self._allocate_stem(frame_name, is_output_name=True)
        if not is_copied:  # photos and frames are lossy already
            is_lossless = frame.index is None and suffix.lower() in (
                ".png",
                ".tif",
                ".tiff",
                ".bmp",
            )
            suffix = ".png" if is_lossless else ".jpg"
        with self._write_atomically(f"{self._format.image_directory}/{stem}{suffix}") as path:
            shutil.copyfile(file, path) if is_copied else save_image(path, pixels)
        return stem + suffix, pixels

    def _allocate_stem(self, path: str, is_output_name: bool = False) -> str:
        """Returns a stem that no other image has, since YOLO label files are named after it."""
        name = path if is_output_name else self._relative_paths.get(path) or get_stream_name(path)
        name = "".join(c if c.isprintable() and c != "\\" else "_" for c in name)
        if self._format is LABEL_FORMATS["yolo"]:  # readers replace the last `images` of a path
            name = re.sub(r"(?<![^/])images/", "images_/", name)
        stem = next(s for s in iter_candidate_stems(name) if s.casefold() not in self._used_stems)
        self._used_stems.add(stem.casefold())
        return stem

    def _write_review_order(self) -> None:
        items, rows = list(self._images.items()), list[tuple]()
        order = rank_for_review(self._uncertainties, np.stack(self._thumbnails))
        for index, count in order.items():
            name, prediction = items[index]
            image, uncertainty = (
                f"{self._format.image_directory}/{name}",
                self._uncertainties[index],
            )
            rows.append((image, round(uncertainty, 3), len(prediction.labels), count))
        with self._write_atomically(REVIEW_FILE_NAME) as path:
            write_csv(path, [("image", "uncertainty", "boxes", "near_duplicates"), *rows])


def _is_portable(file: str) -> bool:
    """Returns whether every tool shows `file` as the model saw it: upright, opaque and 8-bit."""
    if not os.path.isfile(file):
        return False
    with Image.open(file) as image:
        return (
            Path(file).suffix.lower() in _SUFFIXES.get(image.format or "", ())
            and image.mode in ("RGB", "L")
            and "16" not in str(image.tile[0].args)  # Pillow reports a 16-bit PNG as RGB
            and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        )
