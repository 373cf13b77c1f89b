"""The prediction API, which needs no config file."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext
from itertools import count
from typing import Any

from .backends import Backend, BackendOptions, open_backend
from .batching import predict_frames
from .choices import PADDINGS
from .classes import match_classes
from .errors import ConfigError, ImageError, format_truncated_list
from .io.output_directory import get_source_identity
from .io.writer import ResultWriter
from .media.sources import iter_frames
from .nms_notice import format_nms_notice
from .pipeline import Pipeline
from .postprocess.nms import NMS_IOU
from .postprocess.selection import PostprocessConfig
from .prediction import Prediction
from .ranges import validate_ranges
from .tracking import Trackers

Classes = Sequence[str | int] | str | int
DEFAULT_SCORE_THR = 0.25


class YOLOv10Inferencer:
    """Detects objects in images, directories, globs, videos, cameras and network streams.

    An instance is thread-safe, can be pickled, and can be used after a fork.

    Args:
        weights: a checkpoint of this package, an official or Ultralytics file, a hub name, a URL,
            or an exported model.
        backend: 'torch', 'onnxruntime', 'openvino', or 'auto' for the fastest installed one.
        device: 'cpu', 'cuda' or 'cuda:1'. By default a GPU, if the backend can use one.
        imgsz: the long side of the network's input in pixels. Defaults to the training size.
        config: the config of a model with custom modules, as a path or a `Config`.
        score_thr: the score threshold in [0, 1], or 'best' for the one with the best F1 in
            validation. Defaults to 0.25.
        classes: the class names or indices to keep. Defaults to all.
        max_det: the maximum number of detections per image. Defaults to the model's, usually 300.
        padding: of the short side. 'rect' pads to a multiple of 32, 'margin' (the CPU default) adds
            at least 16 pixels first, 'bucket' (the GPU default) rounds that up to one of five
            shapes, and 'square' pads to `imgsz`.
        tile: the tile side in source pixels; images are scaled by `imgsz / tile`. 'off' fits each
            image into `imgsz`. Defaults to the training value.
        raw: keeps near-identical boxes, and makes 'rect' the default padding.
        nms: uses the one-to-many branch, followed by NMS.
        nms_iou: the IoU threshold of that NMS.
        precision: 'fp32', 'bf16', 'fp16' or 'auto': fp16 on a GPU, bf16 with OpenVINO on a CPU that
            supports it, and otherwise fp32.
        threads: the number of CPU threads. By default the runtime uses all available cores.
        cuda_graphs: False disables CUDA graphs, which a GPU uses by default.
        brief: makes 'auto' select the backend with the shortest start-up, for a few images.

    Attributes:
        class_names: the model's class names, by label.

    Raises:
        ConfigError: if an argument is invalid, or the backend is not installed.
        WeightsError: if `weights` cannot be loaded.
    """

    def __init__(
        self,
        weights: str | os.PathLike[str],
        backend: str = "auto",
        device: str | None = None,
        imgsz: int | None = None,
        *,
        config: Any = None,
        score_thr: float | str | None = None,
        classes: Classes | None = None,
        max_det: int | None = None,
        padding: str | None = None,
        tile: int | str | None = None,
        raw: bool = False,
        nms: bool = False,
        nms_iou: float = NMS_IOU,
        precision: str = "auto",
        threads: int | None = None,
        cuda_graphs: bool | None = None,
        brief: bool = False,
    ) -> None:
        if padding not in (None, *PADDINGS):
            raise ConfigError(f"padding is {padding!r}; use one of {PADDINGS}.")
        validate_ranges(dict(nms_iou=nms_iou))
        branch = "one2many" if nms else None
        device = device and str(device)
        options = BackendOptions(device, precision, branch, threads, cuda_graphs, config, brief)
        self._backend_arguments = (get_source_identity(weights), backend, options)
        self._backends = {os.getpid(): open_backend(weights, backend, options)}
        self._array_counters: dict[str, Iterator[int]] = {}  # name the arrays in each out_dir
        self._warned_limits: set[int] = set()
        info = self.backend.info
        if info.selected_with_nms and info.branch == "one2one":
            notice = format_nms_notice(os.fspath(weights))
            logging.getLogger(__name__).warning("%s", notice)
        self.class_names, self.imgsz = info.classes, info.resolve_imgsz(imgsz)
        default_padding = "rect" if raw else "bucket" if self.backend.is_on_gpu else "margin"
        self.padding = padding or (default_padding if info.dynamic else "square")
        self.removes_duplicates = not raw and info.branch == "one2one"
        self.score_thr, self.classes, self.nms_iou = score_thr, classes, nms_iou
        self.max_det = max_det
        if tile is not None and info.letterboxes and info.tile:
            raise ConfigError(f"{weights} has a fixed tile in its graph; export it with --tile.")
        self.tile = info.resolve_tile(tile, self.imgsz)
        self.resolve_selection()

    @property
    def backend(self) -> Backend:
        """The model's runtime in this process; reopened after a fork or unpickling."""
        # Runtime threads do not survive a fork. The parent's backend is kept: freeing it may hang.
        if os.getpid() not in self._backends:
            self._backends[os.getpid()] = open_backend(*self._backend_arguments)
        return self._backends[os.getpid()]

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self), _backends={}, _array_counters={})

    def __call__(
        self,
        inputs: Any,
        batch_size: int | None = None,
        *,
        return_datasamples: bool = False,
        return_vis: bool = False,
        out_dir: str | os.PathLike[str] = "",
        no_save_vis: bool = False,
        no_save_pred: bool = True,
        pred_score_thr: float | None = None,
        **stream_options: Any,
    ) -> dict[str, list]:
        """Runs detection on all `inputs`, and returns the results in `DetInferencer`'s format.

        Args:
            inputs: as for `stream`.
            batch_size: as for `stream`.
            return_datasamples: returns each prediction as a `DetDataSample` instead of a dict.
            return_vis: also returns the drawn images.
            out_dir: the directory to write results to. By default nothing is written.
            no_save_vis: does not write drawn images to `out_dir`.
            no_save_pred: does not write JSON, or MOT text when tracking, to `out_dir`.
            pred_score_thr: `DetInferencer`'s name for `score_thr`.
            **stream_options: the other keyword arguments of `stream`.

        Returns:
            A dict of two lists with one item per image. 'predictions' has dicts of `bboxes` (xyxy
            in the original's pixels), `scores` and `labels`. 'visualization' has (height, width, 3)
            uint8 RGB arrays, or is empty without `return_vis`.
        """
        if pred_score_thr is not None:
            stream_options.setdefault("score_thr", pred_score_thr)
        results: dict[str, list] = dict(predictions=[], visualization=[])
        formats = ["vis"] * (not no_save_vis) + ["json"] * (not no_save_pred)
        formats += ["mot"] * bool(stream_options.get("track") and not no_save_pred)
        writer = None
        if out_dir:
            array_counter = self._array_counters.setdefault(os.path.abspath(out_dir), count())
            writer = ResultWriter(out_dir, self.class_names, formats, array_counter=array_counter)
        with writer or nullcontext():
            for prediction in self.stream(inputs, batch_size=batch_size, **stream_options):
                result = prediction.to_data_sample() if return_datasamples else prediction.to_dict()
                results["predictions"].append(result)
                if return_vis:
                    results["visualization"].append(
                        prediction.draw(self.class_names)[..., ::-1].copy()
                    )
                if writer:
                    writer.write(prediction)
        return results

    def stream(
        self,
        inputs: Any,
        *,
        score_thr: float | str | None = None,
        classes: Classes | None = None,
        max_det: int | None = None,
        multi_label: bool = False,
        batch_size: int | None = None,
        track: bool = False,
        vid_stride: int = 1,
        on_error: Callable[[ImageError], None] | None = None,
    ) -> Iterator[Prediction]:
        """Runs detection lazily, in constant memory.

        Args:
            inputs: a file, directory, glob, URL or camera index; a BGR array, a tensor, a Pillow
                image or a file's bytes; or an iterable of these.
            score_thr: overrides the constructor's.
            classes: overrides the constructor's.
            max_det: overrides the constructor's.
            multi_label: returns a box for each class above the threshold, as COCO evaluation does,
                instead of for its best class only.
            batch_size: the number of same-shape images per forward pass. Defaults to 1 on a CPU,
                and 16 at 640 px on a GPU. A fixed-size export uses its own.
            track: adds `track_ids`, with one tracker for each video, stream or directory.
            vid_stride: processes every `vid_stride`-th frame of a video.
            on_error: receives the error of each unreadable source, which is then skipped.

        Yields:
            One Prediction for each image or frame, in order.

        Raises:
            ImageError: for an unreadable source, unless `on_error` is given.
        """
        validate_ranges(dict(batch_size=batch_size, vid_stride=vid_stride))
        selection = self.resolve_selection(score_thr, classes, max_det)
        selection = selection._replace(multi_label=multi_label)
        trackers = None
        if track:
            has_user_threshold = score_thr is not None or self.score_thr is not None
            model_threshold = self.backend.info.best_score_thr or DEFAULT_SCORE_THR
            trackers = Trackers(
                model_threshold, selection.score_thr if has_user_threshold else None
            )
            selection = selection._replace(score_thr=trackers.min_score)
        scale = self.tile and self.imgsz / self.tile
        scales_max_detections = bool(scale) and max_det is None and self.max_det is None
        settings = (
            self.imgsz,
            scale,
            self.padding,
            self.removes_duplicates,
            self.nms_iou,
            scales_max_detections,
        )
        pipeline = Pipeline(self.backend, selection, *settings, self._warned_limits, batch_size)
        with closing(iter_frames(inputs, vid_stride, self.backend.info.pixel_scaling)) as frames:
            for result in predict_frames(pipeline, frames, inputs):
                if isinstance(result, Prediction):
                    yield trackers.update(result) if trackers else result
                elif on_error:
                    on_error(result)
                else:
                    raise result

    def resolve_selection(
        self,
        score_thr: float | str | None = None,
        classes: Classes | None = None,
        max_det: int | None = None,
    ) -> PostprocessConfig:
        """Returns the `score_thr`, `classes` and `max_det` that `stream` would use, as numbers."""
        info = self.backend.info
        score_thr = _get_first_set(score_thr, self.score_thr, DEFAULT_SCORE_THR)
        max_det = _get_first_set(max_det, self.max_det, info.max_det, info.default_max_det)
        classes = self.classes if classes is None else classes
        if score_thr == "best" and (score_thr := info.best_score_thr) is None:
            raise ConfigError(
                "score_thr is 'best', but the weights store no best threshold for this branch. A "
                "run's best.pth and its exports do; for other weights, test.py prints it."
            )
        if isinstance(score_thr, str) or not 0 <= score_thr <= 1:
            raise ConfigError(f"score_thr is {score_thr!r}; it must be from 0 to 1, or 'best'.")
        validate_ranges(dict(max_det=max_det))
        if isinstance(classes, str | int):
            classes = [classes]
        labels = None if classes is None else tuple(map(self._resolve_label, classes))
        return PostprocessConfig(score_thr, max_det, False, labels)

    def _resolve_label(self, name: str | int) -> int:
        label = match_classes([name], self.class_names)[0] if isinstance(name, str) else name
        if label is None and str(name).isdigit():
            label = int(name)
        if label is None or not 0 <= label < len(self.class_names):
            known = format_truncated_list(self.class_names, 20)
            raise ConfigError(f"The model has no class {name!r}. It has {known}.")
        return int(label)


def _get_first_set(*values: Any) -> Any:
    return next(value for value in values if value is not None)
