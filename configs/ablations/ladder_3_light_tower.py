_base_ = "./ladder_2_dual_assignment.py"

model = dict(bbox_head=dict(cls_tower="light"))
