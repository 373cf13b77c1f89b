_base_ = ["../_base_/model_l.py", "../_base_/finetune.py"]

model = dict(
    backbone=dict(frozen_stages=1),
    bbox_head=dict(one2many_assigner=dict(min_size=16), one2one_assigner=dict(min_size=16)),
)
load_from = "yolov10l"
