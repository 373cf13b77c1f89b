# One-to-one's (alpha, beta) is not a multiple of one-to-many's (0.5, 6).
_base_ = "./ladder_2_dual_assignment.py"

model = dict(bbox_head=dict(one2one_assigner=dict(alpha=0.5, beta=2.0)))
