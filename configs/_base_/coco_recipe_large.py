# The COCO recipe with the stronger augmentation of L and X.
_base_ = "./coco_recipe.py"

train_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(type="YOLOv10LoadImage"),
            dict(
                type="YOLOv10Mosaic", scale=0.9, translate=0.1, mixup=0.15, copy_paste=0.3, flip=0.5
            ),
            dict(type="YOLOv10PackInputs"),
        ]
    )
)
