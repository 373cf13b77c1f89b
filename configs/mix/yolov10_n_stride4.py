# N with a stride-4 level, for small objects. It starts from the official backbone, and from the
# layers of the neck and the head that it shares with N.
_base_ = "../yolov10/yolov10_n_coco.py"

model = dict(
    backbone=dict(out_indices=(1, 2, 3, 4)),
    neck=dict(bottom_up_blocks=["bottleneck", "bottleneck", "cib"]),
    bbox_head=dict(strides=(4, 8, 16, 32)),
)
load_from = "yolov10n"
