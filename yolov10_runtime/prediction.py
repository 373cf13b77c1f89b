"""One image's result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .extras import import_extra
from .lazy_import import import_deploy_module
from .masks import Masks
from .media.drawing import draw_boxes, draw_masks
from .media.frame import Frame
from .media.images import read_image


@dataclass(frozen=True)
class Prediction:
    """The detections of one image or video frame, by descending score.

    Attributes:
        bboxes: (n, 4) float32 x1, y1, x2, y2 in the pixels of the upright original.
        scores: (n,) float32 probabilities.
        labels: (n,) int64 class indices.
        shape: the original's (height, width).
        frame: the source's path, frame index and time.
        track_ids: (n,) ids from 1, or -1 for an unconfirmed track. None without tracking.
        masks: each detection's instance mask. None for a model without masks.
    """

    bboxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    shape: tuple[int, int]
    frame: Frame
    track_ids: np.ndarray | None = None
    masks: Masks | None = None

    @property
    def path(self) -> str | None:
        """The source's path or redacted URL; None for an image in memory."""
        return self.frame.path

    def take(self, index: np.ndarray) -> "Prediction":
        """Returns the detections that a boolean mask or an index array selects."""
        ids = None if self.track_ids is None else self.track_ids[index]
        columns = (self.bboxes[index], self.scores[index], self.labels[index])
        masks = None if self.masks is None else self.masks.take(index)
        return Prediction(*columns, self.shape, self.frame, ids, masks)

    def to_dict(self) -> dict[str, Any]:
        """Returns `labels`, `scores`, `bboxes` and any `track_ids` as lists; `masks` as RLE."""
        names = ["labels", "scores", "bboxes", *["track_ids"] * (self.track_ids is not None)]
        masks = {} if self.masks is None else dict(masks=self.masks.to_rle())
        return {name: getattr(self, name).tolist() for name in names} | masks

    def to_supervision(self, classes: Sequence[str] | None = None) -> Any:
        """Returns a `supervision.Detections`, with `data['class_name']` if `classes` is given."""
        names = dict(class_name=np.array(classes)[self.labels]) if classes else {}
        library, masks = import_extra("supervision"), None
        if self.masks is not None:
            masks = library.CompactMask.from_coco_rle(self.masks.to_rle(), self.bboxes, self.shape)
        return library.Detections(
            self.bboxes, masks, self.scores, self.labels, tracker_id=self.track_ids, data=names
        )

    def to_data_sample(self) -> Any:
        """Returns an mmdet `DetDataSample` with `pred_instances`. Imports torch and mmdet."""
        return import_deploy_module().convert_to_data_sample(self)

    def draw(self, classes: list[str], tags: bool = True) -> np.ndarray:
        """Draws the boxes and any masks on a copy of the image.

        Args:
            classes: the class names, by label.
            tags: whether to write each box's class, score and track id.

        Returns:
            (height, width, 3) uint8 BGR at the original's size.
        """
        image = self.frame.image
        image = read_image(self.path or "")[0] if image is None else image.copy()
        if self.masks is not None:
            draw_masks(
                image, self.masks.take(slice(None, None, -1)).iter_crops(), self.labels[::-1]
            )
        return draw_boxes(
            image, self.bboxes, self.labels, classes, self.scores, self.track_ids, tags
        )
