# The paper's recipe for COCO, from scratch. docs/mmdetection.md says which settings apply.
custom_imports = dict(imports=["mmdet_yolov10"])
default_scope = "mmdet"
runner_type = "YOLOv10Runner"

# Without num_workers, and for evaluation without batch_size, resolve() fits them to the machine.
train_dataloader = dict(
    batch_size=32,
    sampler=dict(type="DefaultSampler", shuffle=True),
    collate_fn=dict(type="yolov10_collate"),
    dataset=dict(
        type="YOLOv10Dataset",
        data_root="data/coco",
        pipeline=[
            dict(type="YOLOv10LoadImage"),
            dict(
                type="YOLOv10Mosaic", scale=0.5, translate=0.1, mixup=0.0, copy_paste=0.0, flip=0.5
            ),
            dict(type="YOLOv10PackInputs"),
        ],
    ),
)
val_dataloader = dict(
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="YOLOv10Dataset",
        data_root="data/coco",
        test_mode=True,
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="YOLOv10Letterbox"),
            dict(type="LoadAnnotations"),
            dict(type="YOLOv10PackInputs"),
        ],
    ),
)
test_dataloader = val_dataloader
val_evaluator = dict(type="YOLOv10Metric")
test_evaluator = val_evaluator

tta_model = dict(
    type="DetTTAModel", tta_cfg=dict(nms=dict(type="nms", iou_threshold=0.7), max_per_img=300)
)
tta_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(
        type="TestTimeAug",
        transforms=[
            [dict(type="RandomFlip", prob=0.0), dict(type="RandomFlip", prob=1.0)],
            [dict(type="YOLOv10Letterbox")],
            [dict(type="LoadAnnotations")],
            [dict(type="YOLOv10PackInputs")],
        ],
    ),
]

train_cfg = dict(type="YOLOv10TrainLoop", max_epochs=500, val_interval=10)
val_cfg = dict(type="YOLOv10ValLoop")
test_cfg = dict(type="YOLOv10TestLoop")

optim_wrapper = dict(
    type="YOLOv10OptimWrapper",
    constructor="YOLOv10OptimizerConstructor",
    optimizer=dict(type="SGD", lr=0.01, momentum=0.937, nesterov=True, weight_decay=5e-4),
    paramwise_cfg=dict(norm_decay_mult=0, bias_decay_mult=0),
    clip_grad=dict(max_norm=10.0),
)
param_scheduler = [
    dict(
        type="YOLOv10LR",
        final_share=0.01,
        warmup_epochs=3,
        min_warmup_iters=100,
        convert_to_iter_based=True,
    ),
    dict(
        type="YOLOv10Momentum",
        start=0.8,
        warmup_epochs=3,
        min_warmup_iters=100,
        convert_to_iter_based=True,
    ),
]

default_hooks = dict(
    setup=dict(type="YOLOv10SetupHook"),
    weights=dict(type="YOLOv10WeightsHook"),
    runtime_info=dict(type="YOLOv10RuntimeInfoHook"),
    accumulation=dict(type="YOLOv10AccumulationHook", nominal_batch_size=64),
    epoch=dict(type="YOLOv10EpochHook", close_mosaic=10),
    ema=dict(type="YOLOv10EMAHook", decay=0.9999, ramp_steps=2000),
    logger=dict(type="LoggerHook", interval=50),
    checkpoint=dict(type="YOLOv10CheckpointHook", interval=1, max_keep_ckpts=3),
    report=dict(type="YOLOv10ReportHook"),
    visualization=dict(type="DetVisualizationHook"),
)

randomness = dict(seed=0)
env_cfg = dict(
    cudnn_benchmark=True,
    mp_cfg=dict(mp_start_method="fork", opencv_num_threads=0),
    dist_cfg=dict(backend="nccl"),
)
visualizer = dict(
    type="DetLocalVisualizer", vis_backends=[dict(type="LocalVisBackend")], name="visualizer"
)
log_processor = dict(type="LogProcessor", window_size=50, by_epoch=True)
log_level = "INFO"
load_from = None
resume = False
