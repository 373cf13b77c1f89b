_base_ = "./model.py"

model = dict(
    backbone=dict(
        deepen_factor=0.33,
        widen_factor=0.5,
        max_channels=1024,
        blocks=["bottleneck", "bottleneck", "bottleneck", "cib"],
        large_kernel=True,
    ),
    neck=dict(deepen_factor=0.33, bottom_up_blocks=["bottleneck", "cib"], large_kernel=True),
)
