# YOLOv10PAFPN on Swin: four levels, from stride 4.
_base_ = "../_base_/imagenet_backbone.py"

model = dict(
    backbone=dict(type="SwinTransformer", embed_dims=96, depths=(2, 2, 6, 2)),
    neck=dict(widths=[48, 96, 192, 384]),
    bbox_head=dict(strides=(4, 8, 16, 32)),
)
optim_wrapper = dict(optimizer=dict(_delete_=True, type="AdamW", lr=1e-4, weight_decay=0.05))
