"""The predict command: detects objects in images, directories, videos and streams."""

import argparse
import logging
import os
import sys
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ..errors import ImageError
from ..inferencer import YOLOv10Inferencer
from ..io.output_directory import get_output_directory
from ..io.review_order import MIN_CANDIDATE_SCORE
from ..io.writer import ResultWriter
from ..media.live import is_stream
from ..media.sources import estimate_frame_count, list_files, sort_numbered_files
from ..media.window import Window
from ..prediction import Prediction
from ..tracking import TrackCounter
from .arguments import get_provided_arguments
from .interrupts import InterruptHandler
from .summary import PredictionSummary, wrap_words

_MAX_BRIEF_IMAGES = 16  # up to this count, the backend's start-up time outweighs its speed
_INFERENCER_OPTIONS = (
    *("config", "backend", "device", "imgsz", "precision", "threads", "cuda_graphs"),
    *("score_thr", "classes", "max_det", "padding", "tile", "raw", "nms", "nms_iou"),
)


def run(args: argparse.Namespace) -> int:
    """Runs the predict command on its parsed arguments.

    Returns:
        The exit status: 0; 1 if a source was unreadable; or 130 if interrupted.
    """
    _configure_logging()
    streams = list(filter(is_stream, args.source))
    files = _list_input_files([s for s in args.source if s not in streams], Path(args.out_dir))
    if is_tracking := args.track or bool(args.line):  # a shell expands *.png to 1, 10, 11, 2
        files = sort_numbered_files(files)
    frame_counts = [-(-estimate_frame_count(file) // args.vid_stride) for file in files]
    image_count = sum(frame_counts) if all(frame_counts) and not streams else None
    shows_progress = image_count != 1 and sys.stdout.isatty() and sys.stderr.isatty()
    errors = []

    def report_error(error: ImageError) -> None:
        errors.append(error)
        erase_bar = "\r\x1b[K" if shows_progress else ""
        print(erase_bar + wrap_words(f"Skipped {error}".split(" ")), file=sys.stderr)

    with ExitStack() as stack:
        window = args.show and stack.enter_context(closing(Window("YOLOv10")))
        inferencer = YOLOv10Inferencer(
            args.weights,
            brief=image_count is not None and image_count <= _MAX_BRIEF_IMAGES,
            **get_provided_arguments(args, *_INFERENCER_OPTIONS),
        )
        classes = inferencer.class_names
        track_counter = TrackCounter(classes, args.line) if is_tracking else None
        summary = PredictionSummary(classes, track_counter)
        draw = partial(_draw_prediction, classes, args)
        is_enabled = dict(json=True, vis=not args.no_save_vis, yolo=args.save_txt, mot=is_tracking)
        formats = [name for name in is_enabled if is_enabled[name]]
        writer = stack.enter_context(ResultWriter(args.out_dir, classes, formats, draw=draw))
        writer.reserve_names(files)
        options = dict(batch_size=args.batch_size, vid_stride=args.vid_stride, track=is_tracking)
        score_thr = inferencer.resolve_selection().score_thr
        dataset = args.save_dataset and stack.enter_context(
            _open_dataset_writer(args, inferencer, files, is_live=bool(streams))
        )
        if has_candidates := dataset and not is_tracking:  # they only add to the uncertainty
            options["score_thr"] = min(score_thr, MIN_CANDIDATE_SCORE)
        predictions: Any = inferencer.stream([*files, *streams], on_error=report_error, **options)
        stack.callback(predictions.close)
        if shows_progress:
            from tqdm import tqdm  # its import takes as long as one prediction

            progress_bar = tqdm(predictions, total=image_count, unit="image", leave=False)
            predictions = stack.enter_context(progress_bar)
        interrupts = stack.enter_context(InterruptHandler())
        start_time = time.perf_counter()
        with suppress(KeyboardInterrupt):
            for prediction in predictions:
                with interrupts.defer_interrupts():
                    if dataset:
                        dataset.add(prediction)
                    if has_candidates:
                        prediction = prediction.take(prediction.scores > score_thr)
                    writer.write(prediction)
                    summary.update(prediction)
                if window and not window.show(draw(prediction), prediction.frame.index is None):
                    break
        elapsed_seconds = time.perf_counter() - start_time - (window.wait_seconds if window else 0)
    print(*summary.format_lines(elapsed_seconds, args.out_dir), sep="\n")
    if dataset and dataset.path.is_dir():
        print(f"Model-labelled dataset: {dataset.path}\nCorrect it in review_order.csv's order.")
    if errors:
        source_count = len(files) + len(streams)
        print(f"error: {len(errors)} of {source_count} sources could not be read.", file=sys.stderr)
    return 130 if interrupts.is_interrupted else int(bool(errors))


def _open_dataset_writer(
    args: argparse.Namespace, inferencer: YOLOv10Inferencer, files: list[str], is_live: bool
) -> Any:
    from ..io.dataset_writer import DatasetWriter  # its imports would delay every prediction

    info, selection = inferencer.backend.info, inferencer.resolve_selection()
    vid_stride = None if is_live else args.vid_stride
    return DatasetWriter(args.out_dir, args.save_dataset, info, selection, files, vid_stride)


class _WrappingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(wrap_words(line.split(" ")) for line in super().format(record).split("\n"))


def _configure_logging() -> None:
    logger = logging.getLogger("yolov10_runtime")
    if not logger.handlers:
        handler = logging.StreamHandler(sys.stdout)
        handler.setFormatter(_WrappingFormatter())
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)


def _draw_prediction(
    classes: list[str], args: argparse.Namespace, prediction: Prediction
) -> np.ndarray:
    image = prediction.draw(classes, tags=not args.no_tags)
    if args.line:
        x1, y1, x2, y2 = map(round, args.line)
        cv2.arrowedLine(image, (x1, y1), (x2, y2), (0, 255, 255), 2, tipLength=0.03)
    return image


def _list_input_files(sources: list[str], out_dir: Path) -> list[str]:
    """Returns the files of `sources`, except the images that earlier runs wrote to `out_dir`."""
    outputs = get_output_directory(out_dir)
    prefix = os.path.join(outputs.path, "")

    def is_result(path: str) -> bool:
        name = path.removeprefix(prefix).replace(os.sep, "/")
        is_candidate = path.startswith(prefix) and name.startswith(("vis/", "dataset/"))
        return is_candidate and outputs.get_owner(name, None) == "another input"

    candidates = dict.fromkeys(file for source in sources for file in list_files(source))
    files = [file for file in candidates if not is_result(os.path.abspath(file))]
    if candidates and not files:
        raise ImageError(f"All sources are results in {prefix}; use another --out-dir")
    return files
