_base_ = "./ladder_4_scdown.py"

model = dict(
    backbone=dict(blocks=["bottleneck", "bottleneck", "bottleneck", "cib"]),
    neck=dict(bottom_up_blocks=["bottleneck", "cib"]),
)
