# YOLOv10PAFPN on CSPNeXt: three inputs, five outputs of equal width.
_base_ = "../_base_/yolov10.py"

model = dict(
    backbone=dict(type="CSPNeXt", deepen_factor=0.167, widen_factor=0.375),
    neck=dict(num_outs=5, out_channels=96),
    bbox_head=dict(strides=(8, 16, 32, 64, 128)),
)
