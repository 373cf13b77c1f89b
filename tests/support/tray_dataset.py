"""Generated YOLO datasets with both tiny and large objects."""

import cv2
import numpy as np

_COLORS = ((0, 0, 255), (200, 120, 0))


def write_dataset(root, classes, shape, train_images, val_images):
    """Write a YOLO dataset, drawing each image from its (label, x1, y1, x2, y2) rows.

    Returns:
        `root`.
    """
    generator, (height, width) = np.random.default_rng(0), shape
    for split, images in dict(train=train_images, val=val_images).items():
        for kind in ("images", "labels"):
            (root / kind / split).mkdir(parents=True)
        for index, rows in enumerate(images):
            image = cv2.resize(generator.integers(30, 90, (4, 4, 3), np.uint8), (width, height))
            lines = []
            for label, x1, y1, x2, y2 in rows:
                image[y1:y2, x1:x2] = _COLORS[label % 2]
                box = np.divide([(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1], shape[::-1] * 2)
                lines.append(" ".join(map(str, [label, *box])))
            cv2.imwrite(str(root / f"images/{split}/{index}.png"), image)
            (root / f"labels/{split}/{index}.txt").write_text("\n".join(lines))
    (root / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {classes}\n")
    return root


def write_trays(root, image_count, shape=(1500, 2000), part_side=20, grid=(6, 10)):
    """Write a dataset whose images have one large tray and a (rows, columns) grid of parts."""
    generator, size = np.random.default_rng(1), np.array(shape[::-1])
    grid_spacing = size // grid[::-1]

    def generate_rows():
        tray_size = (size * generator.uniform(0.45, 0.7, 2)).astype(int)
        corner = generator.integers(size - tray_size)
        rows = [(1, *corner, *(corner + tray_size))]
        for position in np.ndindex(grid[::-1]):
            corner = grid_spacing * position + generator.integers(grid_spacing - part_side - 2)
            rows.append((0, *corner, *(corner + part_side)))
        return rows

    splits = ([generate_rows() for _ in range(count)] for count in (image_count, 4))
    return write_dataset(root, ["part", "tray"], shape, *splits)
