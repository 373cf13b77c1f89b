_base_ = "./model.py"

model = dict(
    backbone=dict(
        deepen_factor=0.67,
        widen_factor=0.75,
        max_channels=768,
        blocks=["bottleneck", "bottleneck", "bottleneck", "cib"],
    ),
    neck=dict(deepen_factor=0.67, bottom_up_blocks=["cib", "cib"]),
)
