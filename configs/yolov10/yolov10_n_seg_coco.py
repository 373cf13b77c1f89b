_base_ = "./yolov10_n_coco.py"

model = dict(bbox_head=dict(type="DualAssignMaskHead"))
train_dataloader = dict(dataset=dict(with_mask=True))
val_dataloader = test_dataloader = dict(dataset=dict(with_mask=True))
val_evaluator = test_evaluator = dict(metric=["bbox", "segm"])
