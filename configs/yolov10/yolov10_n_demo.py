# N from scratch on the generated shapes of `make demo`: minutes on a CPU.
_base_ = "./yolov10_n_coco.py"

train_dataloader = dict(
    batch_size=16,
    dataset=dict(
        data_root="work_dirs/demo/data",
        pipeline=[
            dict(type="YOLOv10LoadImage", imgsz=128),
            dict(type="YOLOv10Mosaic", imgsz=128),
            dict(type="YOLOv10PackInputs"),
        ],
    ),
)
val_dataloader = dict(
    dataset=dict(
        data_root="work_dirs/demo/data",
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="YOLOv10Letterbox", imgsz=128),
            dict(type="LoadAnnotations"),
            dict(type="YOLOv10PackInputs"),
        ],
    )
)
test_dataloader = val_dataloader

model = dict(bbox_head=dict(num_classes=3))
train_cfg = dict(max_epochs=20, val_interval=5)
optim_wrapper = dict(optimizer=dict(_delete_=True, type="AdamW", lr=0.003, weight_decay=0.01))
param_scheduler = [dict(type="YOLOv10LR", max_warmup_share=0.05, convert_to_iter_based=True)]
default_hooks = dict(accumulation=dict(nominal_batch_size=16), checkpoint=dict(interval=5))
