# The recipe for a backbone that was pretrained on ImageNet, and so expects its normalisation.
_base_ = "./yolov10.py"

model = dict(
    data_preprocessor=dict(
        mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], batch_augments=None
    )
)
# YOLOv10BatchHSV works on RGB/255, so colour changes move into the pipeline.
train_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(type="YOLOv10LoadImage"),
            dict(type="YOLOv10Mosaic"),
            dict(type="YOLOXHSVRandomAug"),
            dict(type="YOLOv10PackInputs"),
        ]
    )
)
