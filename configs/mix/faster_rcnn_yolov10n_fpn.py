# YOLOv10Backbone, from the official weights, under a two-stage detector.
_base_ = "mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py"
custom_imports = dict(imports=["mmdet_yolov10"])
default_hooks = dict(setup=dict(type="YOLOv10SetupHook"))

model = dict(
    data_preprocessor=dict(mean=[0, 0, 0], std=[255, 255, 255], bgr_to_rgb=True),
    backbone=dict(
        _delete_=True,
        type="YOLOv10Backbone",
        out_indices=(1, 2, 3, 4),
        frozen_stages=1,
        norm_eval=True,
        init_cfg=dict(type="Pretrained", checkpoint="yolov10n"),
    ),
    neck=dict(in_channels=[32, 64, 128, 256]),
    roi_head=dict(bbox_roi_extractor=dict(roi_layer=dict(use_torchvision=True))),
)
