# DualAssignHead on ResNet and a five-level FPN, under RetinaNet's pipeline and optimiser.
_base_ = "mmdet::retinanet/retinanet_r18_fpn_1x_coco.py"
custom_imports = dict(imports=["mmdet_yolov10"])
default_hooks = dict(setup=dict(type="YOLOv10SetupHook"))

model = dict(
    bbox_head=dict(
        _delete_=True,
        type="DualAssignHead",
        num_classes=80,
        in_channels=256,
        strides=(8, 16, 32, 64, 128),
    ),
    train_cfg=None,
    test_cfg=dict(_delete_=True, score_thr=0.001, max_per_img=300),
)
val_cfg = dict(type="YOLOv10ValLoop")
test_cfg = dict(type="YOLOv10TestLoop")
