# Trained alone, the one-to-one branch does not detach its features.
_base_ = "./ladder_2_dual_assignment.py"

model = dict(bbox_head=dict(branches=["one2one"]))
