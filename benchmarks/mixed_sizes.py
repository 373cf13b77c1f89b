"""Fine-tunes on generated 2000x1500 images with 60 parts and one tray each, and prints AP by class.

python -m benchmarks.mixed_sizes yolov10n.pt --work-dir work_dirs/mixed [--tile off] [--device cuda]
"""

import argparse
from pathlib import Path

from mmdet_yolov10 import train
from tests.support.tray_dataset import write_trays


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights")
    parser.add_argument("--work-dir", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--images", type=int, default=16)
    parser.add_argument("--tile", choices=["auto", "off"], default="auto")
    parser.add_argument("--device")
    flags = vars(parser.parse_args())
    data = write_trays(flags["work_dir"] / "data", flags.pop("images"))
    flags["work_dir"] /= "run"
    metrics = train("yolov10_n_finetune", data=data, **flags).metrics
    print(f"AP: parts {metrics['coco/bbox_mAP_s']:.3f}, trays {metrics['coco/bbox_mAP_l']:.3f}")


if __name__ == "__main__":
    main()
