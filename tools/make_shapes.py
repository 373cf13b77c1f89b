"""Write a small generated dataset of colored shapes, in COCO's layout."""

import argparse
from pathlib import Path

from mmdet_yolov10.datasets.synthetic import write_shapes

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--train", type=int, default=256)
    parser.add_argument("--val", type=int, default=32)
    args = parser.parse_args()
    if min(args.train, args.val) < 0:
        parser.error(f"--train and --val must be at least 0, got {args.train} and {args.val}.")
    print(f"Wrote {write_shapes(args.directory, args.train, args.val)}")
