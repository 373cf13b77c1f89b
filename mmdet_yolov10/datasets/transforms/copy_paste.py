"""Copy-paste augmentation: pastes mirrored copies of objects where they occlude little."""

import numpy as np

from yolov10_runtime.geometry.boxes import compute_box_areas, compute_pairwise_intersections
from yolov10_runtime.geometry.scale_translate import ScaleTranslate

from .mosaic_layout import MosaicLayout, MosaicTile

_MAX_OCCLUDED_FRACTION = 0.3


def copy_paste(layout: MosaicLayout, fraction: float) -> MosaicLayout:
    """Paste horizontally mirrored copies of a layout's objects.

    Args:
        layout: An object is eligible if it has a polygon and its mirrored box covers less than 30%
            of every box.
        fraction: The fraction of the eligible objects to paste.

    Returns:
        The layout with the copies appended.
    """
    mirror = ScaleTranslate(-1, 1, layout.size, 0)
    candidates = np.flatnonzero([len(polygon) for polygon, _ in layout.polygons])
    if not len(candidates):
        return layout
    mirrored = mirror.transform_boxes(layout.boxes)
    max_overlaps = _MAX_OCCLUDED_FRACTION * compute_box_areas(layout.boxes)
    is_eligible = [
        (compute_pairwise_intersections(mirrored[chunk], layout.boxes) < max_overlaps).all(1)
        for chunk in np.array_split(candidates, len(candidates) // 256 + 1)
    ]
    eligible = candidates[np.concatenate(is_eligible)]
    selected = np.random.permutation(eligible)[: round(fraction * len(eligible))]
    copies = [
        (polygon, MosaicTile(tile.sample, tile.image_transform.compose(mirror)))
        for polygon, tile in (layout.polygons[index] for index in selected.tolist())
    ]
    return MosaicLayout(
        layout.size,
        layout.tiles,
        np.concatenate([layout.boxes, mirrored[selected]]),
        np.concatenate([layout.labels, layout.labels[selected]]),
        layout.polygons + copies,
        len(copies),
    )
