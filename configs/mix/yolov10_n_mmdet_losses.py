# mmdet's losses inside DualAssignHead.
_base_ = "../yolov10/yolov10_n_coco.py"

model = dict(
    bbox_head=dict(
        loss_cls=dict(type="QualityFocalLoss", use_sigmoid=True, beta=2.0),
        loss_bbox=dict(type="GIoULoss", loss_weight=2.0),
        loss_dfl=dict(type="DistributionFocalLoss", loss_weight=0.25),
    )
)
