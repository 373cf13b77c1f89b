_base_ = "./model.py"

model = dict(
    backbone=dict(
        deepen_factor=1.0,
        widen_factor=1.25,
        max_channels=512,
        blocks=["bottleneck", "bottleneck", "cib", "cib"],
    ),
    neck=dict(
        deepen_factor=1.0, top_down_blocks=["cib", "bottleneck"], bottom_up_blocks=["cib", "cib"]
    ),
)
