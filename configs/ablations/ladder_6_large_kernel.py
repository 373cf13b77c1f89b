_base_ = "./ladder_5_cib.py"

model = dict(backbone=dict(large_kernel=True), neck=dict(large_kernel=True))
