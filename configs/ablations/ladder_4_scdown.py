_base_ = "./ladder_3_light_tower.py"

model = dict(
    backbone=dict(downsample=["conv", "conv", "scdown", "scdown"]),
    neck=dict(downsample=["conv", "scdown"]),
)
