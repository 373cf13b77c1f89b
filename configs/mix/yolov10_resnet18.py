# YOLOv10PAFPN on ResNet: three levels, narrower than their inputs.
_base_ = "../_base_/imagenet_backbone.py"

model = dict(
    backbone=dict(
        type="ResNet",
        depth=18,
        out_indices=(1, 2, 3),
        norm_eval=False,
        init_cfg=dict(type="Pretrained", checkpoint="torchvision://resnet18"),
    ),
    neck=dict(widths=[64, 128, 256]),
)
