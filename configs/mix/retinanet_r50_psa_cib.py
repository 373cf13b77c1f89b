# CIB and PSA as plugins in ResNet's last two stages.
_base_ = "mmdet::retinanet/retinanet_r50_fpn_1x_coco.py"
custom_imports = dict(imports=["mmdet_yolov10"])
default_hooks = dict(setup=dict(type="YOLOv10SetupHook"))

model = dict(
    backbone=dict(
        plugins=[
            dict(cfg=dict(type="CIB"), stages=(False, False, True, False), position="after_conv2"),
            dict(cfg=dict(type="PSA"), stages=(False, False, False, True), position="after_conv2"),
        ],
        norm_eval=False,  # the plugins' BatchNorm has no pretrained statistics to keep
    )
)
