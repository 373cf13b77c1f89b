# YOLOv8-S with both branches: NMS-free.
_base_ = "../_base_/yolov10.py"

model = dict(
    backbone=dict(widen_factor=0.5, downsample="conv", num_psa_blocks=0),
    neck=dict(downsample="conv"),
    bbox_head=dict(cls_tower="plain"),
)
