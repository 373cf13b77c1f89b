"""A small generated dataset in COCO's layout, for the demo, tests and benchmarks."""

import json
from pathlib import Path

import cv2
import numpy as np

from yolov10_runtime.errors import DataError
from yolov10_runtime.media.drawing import save_image

CLASSES = ("disc", "square", "triangle")
_VERTEX_COUNTS = (24, 4, 3)
_COLORS = ((40, 40, 220), (60, 200, 60), (230, 120, 40))
_INFO = dict(description="Generated shapes")


def _generate_image(
    rng: np.random.Generator, width: int, height: int
) -> tuple[np.ndarray, list[dict]]:
    """Return a BGR image with two to four shapes, and their COCO annotations."""
    noise = rng.integers(70, 150, (4, 4, 3), np.uint8)
    image = cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC)
    quadrant_size, objects = np.array([width, height]) / 2, []
    # At most one shape in each quadrant, so that none occludes another.
    for quadrant in rng.permutation(4)[: rng.integers(2, 5)]:
        label = int(rng.integers(len(CLASSES)))
        radius = rng.uniform(0.3, 0.48) * quadrant_size.min()
        center = np.array(divmod(quadrant, 2)) * quadrant_size + rng.uniform(
            radius, quadrant_size - radius
        )
        angles = 2 * np.pi * (np.arange(_VERTEX_COUNTS[label]) + 0.5) / _VERTEX_COUNTS[label]
        vertices = (center + radius * np.stack([np.sin(angles), np.cos(angles)], 1)).round()
        color = (_COLORS[label] + rng.uniform(-25, 25, 3)).tolist()
        cv2.fillPoly(image, [vertices.astype(np.int32)], color)
        box = list(cv2.boundingRect(vertices.astype(np.int32)))
        polygons = [(vertices + 0.5).ravel().tolist()]
        objects.append(
            dict(category_id=label + 1, bbox=box, area=box[2] * box[3], segmentation=polygons)
        )
    return image, objects


def write_shapes(
    root: Path, train: int = 256, val: int = 32, width: int = 160, height: int = 120
) -> Path:
    """Write a COCO dataset of discs, squares and triangles.

    Args:
        root: The output directory.
        train: The number of training images.
        val: The number of validation images. With 0, the training images are used again.
        width: The image width in pixels.
        height: The image height in pixels.

    Returns:
        `root`.

    Raises:
        DataError: `root` is neither empty nor an earlier result of this function.
    """
    label_file = root / "annotations" / "instances_train2017.json"
    is_generated = (
        label_file.is_file() and _INFO["description"].encode() in label_file.read_bytes()[:100]
    )
    if root.exists() and any(root.iterdir()) and not is_generated:
        raise DataError(f"{root} is not empty; pass a new directory for the generated data.")
    label_file.parent.mkdir(parents=True, exist_ok=True)
    for split, image_count, seed in (
        ("train2017", train, 0),
        ("val2017", val or train, int(val > 0)),
    ):
        rng = np.random.default_rng(seed)
        images: list[dict] = []
        annotations: list[dict] = []
        for index in range(1, image_count + 1):
            image, objects = _generate_image(rng, width, height)
            save_image(root / split / f"{index:06}.jpg", image)
            images.append(dict(id=index, file_name=f"{index:06}.jpg", width=width, height=height))
            for entry in objects:
                annotations.append(dict(entry, id=len(annotations) + 1, image_id=index, iscrowd=0))
        categories = [dict(id=index, name=name) for index, name in enumerate(CLASSES, 1)]
        content = dict(info=_INFO, images=images, annotations=annotations, categories=categories)
        label_file.with_name(f"instances_{split}.json").write_text(json.dumps(content))
    return root
