# What fine-tuning changes in the COCO recipe; docs/fine-tuning.md has the reasons.
_base_ = "./coco_recipe.py"

train_dataloader = dict(
    batch_size=16,
    dataset=dict(
        pipeline=[
            dict(type="YOLOv10LoadImage", cache_mb=1024, tile="auto"),
            dict(type="YOLOv10Mosaic", scale=0.25, translate=0.1, flip=0.5, max_object_share=0.25),
            dict(type="YOLOv10PackInputs"),
        ]
    ),
)
train_cfg = dict(max_epochs=100, val_interval=1)
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="AdamW", lr=2e-4, weight_decay=0.01),
    paramwise_cfg=dict(custom_keys=dict(cls_towers=dict(lr_mult=25, max_lr=5e-3))),
)
param_scheduler = [
    dict(type="YOLOv10LR", full_rate_boxes=2000, max_warmup_share=0.1, convert_to_iter_based=True),
    dict(type="YOLOv10Momentum", max_warmup_share=0.1, convert_to_iter_based=True),
]
default_hooks = dict(
    transfer=dict(type="YOLOv10TransferHook"),
    known_classes=dict(type="YOLOv10KnownClassHook"),
    accumulation=dict(nominal_batch_size=16),
    ema=dict(max_ramp_share=0.3),
    logger=dict(interval=10),
)
