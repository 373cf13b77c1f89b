# This is YOLOv10-S.
_base_ = "./ladder_6_large_kernel.py"

model = dict(backbone=dict(num_psa_blocks=1))
