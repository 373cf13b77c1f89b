# What every scale shares. The defaults of the backbone and the neck are close to N.
model = dict(
    type="YOLOv10Detector",
    data_preprocessor=dict(
        type="YOLOv10Preprocessor",
        batch_augments=[dict(type="YOLOv10BatchHSV", hue=0.015, saturation=0.7, value=0.4)],
    ),
    backbone=dict(type="YOLOv10Backbone"),
    neck=dict(type="YOLOv10PAFPN"),
    bbox_head=dict(
        type="DualAssignHead",
        num_classes=80,  # resolve() takes it from the data
        one2many_assigner=dict(type="ConsistentTaskAlignedAssigner", topk=10, alpha=0.5, beta=6.0),
        one2one_assigner=dict(type="ConsistentTaskAlignedAssigner", topk=1, alpha=0.5, beta=6.0),
    ),
    test_cfg=dict(score_thr=0.001, max_per_img=300),
)
