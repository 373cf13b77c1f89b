# DualAssignHead makes RTMDet NMS-free, under RTMDet's own pipeline and optimiser.
_base_ = "mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py"
custom_imports = dict(imports=["mmdet_yolov10"])
default_hooks = dict(setup=dict(type="YOLOv10SetupHook"))

model = dict(
    bbox_head=dict(_delete_=True, type="DualAssignHead", num_classes=80, in_channels=96),
    train_cfg=None,
    test_cfg=dict(_delete_=True, score_thr=0.001, max_per_img=300),
)
val_cfg = dict(type="YOLOv10ValLoop")
test_cfg = dict(type="YOLOv10TestLoop")
