# retinanet_yolov10n_fpn from scratch, with GroupNorm and ReLU.
_base_ = "./retinanet_yolov10n_fpn.py"

model = dict(
    backbone=dict(
        norm_cfg=dict(type="GN", num_groups=8),
        act_cfg=dict(type="ReLU"),
        frozen_stages=-1,
        init_cfg=None,
    )
)
