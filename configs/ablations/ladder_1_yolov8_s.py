# The paper's baseline: YOLOv8-S, with one-to-many only, and so with NMS.
_base_ = "./ladder_2_dual_assignment.py"

model = dict(bbox_head=dict(branches=["one2many"]))
