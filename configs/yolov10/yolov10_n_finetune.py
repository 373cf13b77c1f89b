_base_ = ["../_base_/model_n.py", "../_base_/finetune.py"]

model = dict(
    backbone=dict(frozen_stages=1),
    bbox_head=dict(
        one2many_assigner=dict(min_size=16),
        one2one_assigner=dict(min_size=16),
        default_cls_channels=80,  # as in the official weights, whatever the number of classes
    ),
)
load_from = "yolov10n"
