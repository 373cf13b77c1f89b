"""Runs `train` or `test` with --amp on a CPU that lacks bf16. It shows accuracy, not speed.

    python benchmarks/emulated_bf16.py test yolov10_n_coco yolov10n --data path/to/coco

bf16 hardware multiplies bf16 values, sums them in fp32 and rounds the sum. The convolutions here do
the same through the fp32 kernels, as PyTorch's own fallback is too slow to train with. Their
gradients are rounded too, by the casts. All other operations are PyTorch's own bf16 ones.
"""

import sys

import torch
import torch.nn.functional as F

from mmdet_yolov10.cli import main


def emulate_conv2d(x, weight, bias=None, *args, **kwargs):
    if not torch.is_autocast_enabled("cpu"):
        return torch.conv2d(x, weight, bias, *args, **kwargs)
    rounded = [
        None if tensor is None else tensor.bfloat16().float() for tensor in (x, weight, bias)
    ]
    with torch.autocast("cpu", enabled=False):
        return torch.conv2d(*rounded, *args, **kwargs).bfloat16()


if __name__ == "__main__":
    F.conv2d = emulate_conv2d
    sys.exit(main([*sys.argv[1:], "--amp"]))
