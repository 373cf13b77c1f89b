"""The metadata that a runtime needs to run a model. Exported models store it as JSON."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..errors import ConfigError, WeightsError
from ..geometry.letterbox import STRIDE, validate_imgsz, validate_tile
from ..geometry.tiles import (
    ONE_PASS_PIXELS,
    REFERENCE_AREA,
    REFERENCE_MAX_DETECTIONS,
    TILE_SIDE,
    compute_tile_shape,
)
from ..media.pixel_scaling import LEGACY_PIXEL_SCALING, PIXEL_SCALING

METADATA_KEY = "mmdet_yolov10"
# Format 2 added the fields default_max_det to letterboxes; 3, those to rectangle; 4, has_masks.
EXPORT_FORMAT = 4


@dataclass(frozen=True)
class ModelInfo:
    """A model's classes, input format and preprocessing. Field names are stored in exports."""

    classes: list[str]
    strides: list[int]
    imgsz: int
    branch: str  # 'one2one' or 'one2many'
    form: str = "split"  # 'split' (body and box towers), 'end_to_end', 'official' or 'raw'
    dynamic: bool = True  # the network takes any batch size, height and width
    batch_size: int = 1  # of a graph that is not dynamic
    max_det: int | None = None  # the output row count of a graph that selects its top anchors
    default_max_det: int = 300
    best_score_thr: float | None = None  # the threshold with the best F1 in validation

    tile: int | None = None  # tile side in source pixels; images are scaled by imgsz / tile
    letterboxes: bool = False  # the graph takes uint8 RGB of any size

    whole_image_pass: bool = False  # with `tile`: a second pass at `imgsz` detects large objects
    pixel_scaling: int = PIXEL_SCALING  # the version that the model was trained with
    split: Any = None  # JSON data: the automatic train/val split, as in the checkpoint
    selected_with_nms: bool = False  # training validated the one-to-many branch, with NMS
    rectangle: list[int] | None = None  # the (height, width) of a fixed input that is not square

    has_masks: bool = False  # the graphs also output mask coefficients and prototypes

    @property
    def input_shape(self) -> tuple[int, int]:
        """The (height, width) of a graph that is not dynamic."""
        height, width = self.rectangle or (self.imgsz, self.imgsz)
        return height, width

    @property
    def stride(self) -> int:
        """The number of pixels that the input's sides must be multiples of."""
        return max(*self.strides, STRIDE)

    def clamp_max_detections(self, limit: int) -> int:
        """Returns `limit`, or the graph's output row count `max_det` if that is lower."""
        return min(limit, self.max_det or limit)

    def get_tower_files(self, body_file: Path) -> list[Path]:
        """Returns each level's box tower file beside `body_file`; none for a dense graph."""
        levels = range(len(self.strides) if self.form == "split" else 0)
        return [body_file.with_stem(f"{body_file.stem}_tower{level}") for level in levels]

    def get_tile_shape(self, size: tuple[int, ...]) -> tuple[int, int] | None:
        """Returns the tile (height, width) for a scaled image's `size`; None for one pass."""
        if not self.dynamic:
            return self.imgsz, self.imgsz
        if self.letterboxes and self.whole_image_pass:  # the graph runs that pass on its input
            return None
        # A graph's fixed `max_det` limits the area that one pass may cover.
        max_area = (self.max_det or math.inf) / REFERENCE_MAX_DETECTIONS * REFERENCE_AREA
        if size[0] * size[1] <= min(max_area, ONE_PASS_PIXELS):
            return None
        return compute_tile_shape(size, int(min(max(max_area**0.5, 256), TILE_SIDE)), self.stride)

    def resolve_tile(self, requested: int | str | None, imgsz: int) -> int | None:
        """Returns the tile side in source pixels, or None if images are fitted to `imgsz`.

        Args:
            requested: a tile side, 'off', or None or 'auto' for the model's.
            imgsz: the input size that a tile is scaled to.
        """
        if requested in (None, "auto"):
            return self.tile
        if self.rectangle and requested != "off":
            raise ConfigError("Tiles are square, and this model's input is a rectangle.")
        return None if requested == "off" else validate_tile(requested, imgsz)

    def resolve_imgsz(self, requested: int | None) -> int:
        """Returns `requested`, or the model's `imgsz` for None. Raises ConfigError if unusable."""
        if requested not in (None, self.imgsz) and not self.dynamic:
            raise ConfigError(
                f"imgsz is {requested}, but this model was exported for "
                f"{self.rectangle or self.imgsz} only. "
                "Export it again with --imgsz or --dynamic."
            )
        return validate_imgsz(self.imgsz if requested is None else requested, self.stride)

    def to_json(self) -> str:
        """Serialises the fields, with the export format's version."""
        return json.dumps(dict(asdict(self), format_version=EXPORT_FORMAT))

    @classmethod
    def from_json(cls, text: str | None, source: object) -> "ModelInfo":
        """Parses `to_json`'s output. Raises WeightsError for `source` if it is None or too new."""
        if text is None:
            raise WeightsError(
                f"{source} was not written by tools/export.py, so its inputs and outputs are "
                "unknown. Export the weights again."
            )
        fields = json.loads(text)
        if (version := fields.pop("format_version")) not in range(1, EXPORT_FORMAT + 1):
            raise WeightsError(f"{source} has export format {version}. Upgrade mmdet_yolov10.")
        return cls(**{"pixel_scaling": LEGACY_PIXEL_SCALING, **fields})
