_base_ = "./model.py"

model = dict(
    backbone=dict(deepen_factor=0.33, widen_factor=0.25, max_channels=1024),
    neck=dict(deepen_factor=0.33, bottom_up_blocks=["bottleneck", "cib"], large_kernel=True),
)
