"""Draws boxes, masks and captions on BGR images, and builds contact sheets."""

import colorsys
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import batched
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..geometry.bitmaps import Bitmap
from ..geometry.letterbox import apply_letterbox
from ..geometry.polygons import rasterize_polygons
from .fonts import find_renderable_text

type Color = tuple[int, ...]  # BGR, 0 to 255

CAPTION_COLOR = (70, 70, 70)
_MIN_CAPTION_HEIGHT, _MIN_TAG_HEIGHT, _MAX_TAG_LENGTH = 20, 12, 80
_MAX_TAGGED_SMALL_BOXES = 12
_MASK_OPACITY = 0.45


def get_class_color(label: int) -> Color:
    """Returns the BGR color of a class index."""
    # Hue steps of the golden ratio keep consecutive classes distinct.
    rgb = colorsys.hsv_to_rgb((0.58 + label * 0.618034) % 1, 0.85, 0.8)
    return tuple(round(255 * channel) for channel in rgb[::-1])


@lru_cache(maxsize=2048)
def draw_tag(text: str, color: Color, height: int) -> np.ndarray:
    """Returns a read-only (height, W, 3) BGR image of up to 80 white characters on `color`."""
    text, font_path = find_renderable_text(text[:_MAX_TAG_LENGTH])
    font = ImageFont.truetype(font_path, round(height * 0.75))
    image = Image.new("RGB", (round(font.getlength(text)) + 4, height), color)
    ImageDraw.Draw(image).text((2, height / 2), text, "white", font, anchor="lm")
    return np.asarray(image)


def draw_boxes(
    image: np.ndarray,
    boxes: Sequence | np.ndarray,
    labels: Sequence[int] | np.ndarray,
    classes: Sequence[str],
    scores: Sequence[float] | np.ndarray | None = None,
    track_ids: np.ndarray | None = None,
    tags: bool = True,
    color: Color | None = None,
) -> np.ndarray:
    """Draws boxes in place, with the first one on top.

    Lines and tags shrink with their box. If there are many small boxes, they show no class name.

    Args:
        image: An (H, W, 3) uint8 BGR image.
        boxes: (N, 4) xyxy in the pixels of `image`.
        labels: (N,) indices into `classes`.
        classes: The class names.
        scores: (N,) scores to show after the class names.
        track_ids: (N,) ids to show instead of the scores; negative for an untracked box.
        tags: Whether to draw any text.
        color: One BGR color for all boxes, instead of each class's.

    Returns:
        `image`.
    """
    height, width = image.shape[:2]
    thickness = max(round(max(height, width) / 400), 1)
    corners = np.reshape(boxes, (-1, 4)).round().astype(int)
    sides = (corners[:, 2:] - corners[:, :2]).max(1)
    is_small = sides < 3 * (8 + 4 * thickness)
    is_crowded = is_small.sum() > _MAX_TAGGED_SMALL_BOXES
    for index in reversed(range(len(labels))):
        (left, top, right, bottom), side = corners[index].tolist(), int(sides[index])
        box_color = color or get_class_color(int(labels[index]))
        cv2.rectangle(
            image, (left, top), (right, bottom), box_color, min(thickness, side // 16 + 1)
        )
        words = [classes[labels[index]], *([] if scores is None else [f"{scores[index]:.2f}"])]
        words = [] if is_crowded and is_small[index] else words
        if track_ids is not None and track_ids[index] >= 0:
            words = [f"#{track_ids[index]}", *words[:1]]
        if tags and words:
            tag_height = min(8 + 4 * thickness, max(side // 3, _MIN_TAG_HEIGHT))
            tag = np.hstack([draw_tag(word, box_color, tag_height) for word in words])
            x, y = max(min(left, width - tag.shape[1]), 0), max(top - tag_height, 0)
            region = image[y : y + tag_height, x : x + tag.shape[1]]
            region[:] = tag[: region.shape[0], : region.shape[1]]
    return image


def draw_masks(
    image: np.ndarray, bitmaps: Iterable[Bitmap], labels: Sequence[int] | np.ndarray
) -> np.ndarray:
    """Tints each mask with its class's color in an (H, W, 3) uint8 BGR `image`, and returns it."""
    for bitmap, label in zip(bitmaps, labels):
        if bitmap.pixels.size:
            region, tint = image[bitmap.region], np.array(get_class_color(int(label)))
            matrix = np.column_stack([np.eye(3) * (1 - _MASK_OPACITY), tint * _MASK_OPACITY])
            cv2.copyTo(cv2.transform(region, matrix), bitmap.pixels.view(np.uint8), region)
    return image


def add_caption(image: np.ndarray, text: str, color: Color = CAPTION_COLOR) -> np.ndarray:
    """Returns a copy of an (H, W, 3) BGR image with a bar of `text` on `color` above it.

    The bar is max(20, W // 60) pixels high. Text that does not fit is shortened in the middle.
    """
    width, length = image.shape[1], min(len(text), _MAX_TAG_LENGTH - 3)
    height = max(width // 60, _MIN_CAPTION_HEIGHT)
    tag = draw_tag(text, color, height)
    while length > 2 and (tag.shape[1] > width or len(text) > _MAX_TAG_LENGTH):
        length = min(length - 1, length * width // tag.shape[1])
        text = f"{text[: length // 2]}...{text[len(text) - length // 2 :]}"
        tag = draw_tag(text, color, height)
    bar = np.full((height, width, 3), color, np.uint8)
    bar[:, : tag.shape[1]] = tag[:, :width]
    return np.vstack([bar, image])


def build_contact_sheet(
    images: Sequence[np.ndarray], columns: int, captions: Sequence[str] = ()
) -> np.ndarray:
    """Lays images out in a grid, row by row, with white borders.

    Args:
        images: At least one (H, W, 3) uint8 BGR image, all of one size.
        columns: Images per row.
        captions: One line of text per image, drawn above it by `add_caption`.

    Returns:
        The grid as one BGR image.
    """
    if captions:
        images = [add_caption(*pair) for pair in zip(images, captions, strict=True)]
    tiles = [np.pad(image, ((2, 2), (2, 2), (0, 0)), constant_values=255) for image in images]
    tiles += [np.full_like(tiles[0], 255)] * (-len(tiles) % columns)
    return np.vstack([np.hstack(row) for row in batched(tiles, columns)])


def draw_thumbnail(
    image: np.ndarray,
    shape: tuple[int, int],
    size: int,
    boxes: Sequence | np.ndarray,
    labels: Sequence[int] | np.ndarray,
    classes: Sequence[str],
    scores: Sequence[float] | np.ndarray | None = None,
    polygons: Sequence[Sequence] = (),
) -> np.ndarray:
    """Letterboxes a copy of an image to a square, and draws boxes on it.

    Args:
        image: A BGR image, which may have been decoded at a reduced size.
        shape: The source image's (height, width).
        size: The thumbnail's side in pixels.
        boxes: (N, 4) xyxy in source pixels.
        labels: (N,) indices into `classes`.
        classes: The class names.
        scores: (N,) scores to show after the class names.
        polygons: Each object's mask as a list of polygons in source pixels, if there are masks.

    Returns:
        A (size, size, 3) uint8 BGR image.
    """
    thumbnail, letterbox = apply_letterbox(image, size, full_shape=shape)
    boxes = letterbox.transform_boxes(np.reshape(boxes, (-1, 4)))
    outlines = (
        [letterbox.transform_points(np.reshape(part, (-1, 2))) for part in parts]
        for parts in polygons
    )
    bitmaps = (rasterize_polygons(parts, thumbnail.shape) for parts in outlines)
    return draw_boxes(draw_masks(thumbnail.copy(), bitmaps, labels), boxes, labels, classes, scores)


def save_image(path: Path, image: np.ndarray) -> None:
    """Writes a BGR image in the format of the path's suffix, creating parent directories."""
    # cv2.imwrite cannot open non-ASCII paths on Windows, and fails silently.
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix, image)[1].tobytes())
