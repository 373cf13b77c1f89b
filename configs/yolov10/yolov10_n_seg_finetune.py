_base_ = "./yolov10_n_finetune.py"

model = dict(bbox_head=dict(type="DualAssignMaskHead"))
train_dataloader = dict(dataset=dict(with_mask=True))
val_dataloader = test_dataloader = dict(dataset=dict(with_mask=True))
val_evaluator = test_evaluator = dict(metric=["bbox", "segm"])
optim_wrapper = dict(
    paramwise_cfg=dict(custom_keys=dict(mask_branch=dict(lr_mult=25, max_lr=5e-3)))
)
