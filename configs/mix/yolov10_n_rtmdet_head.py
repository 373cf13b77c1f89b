# RTMDet's head on YOLOv10's backbone, neck and data pipeline.
_base_ = "../yolov10/yolov10_n_coco.py"

model = dict(
    neck=dict(out_channels=64),
    bbox_head=dict(
        _delete_=True,
        type="RTMDetSepBNHead",
        num_classes=80,
        feat_channels=64,
        stacked_convs=2,
        anchor_generator=dict(type="MlvlPointGenerator", offset=0, strides=[8, 16, 32]),
        bbox_coder=dict(type="DistancePointBBoxCoder"),
        loss_cls=dict(type="QualityFocalLoss", use_sigmoid=True, beta=2.0),
        loss_bbox=dict(type="GIoULoss", loss_weight=2.0),
        with_objectness=False,
        exp_on_reg=True,
        act_cfg=dict(type="SiLU"),
    ),
    train_cfg=dict(
        assigner=dict(type="DynamicSoftLabelAssigner", topk=13), allowed_border=-1, pos_weight=-1
    ),
    test_cfg=dict(nms_pre=30000, min_bbox_size=0, nms=dict(type="nms", iou_threshold=0.65)),
)
