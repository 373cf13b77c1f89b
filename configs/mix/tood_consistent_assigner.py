# ConsistentTaskAlignedAssigner inside TOODHead, which passes it alpha and beta from train_cfg.
_base_ = "mmdet::tood/tood_r50_fpn_1x_coco.py"
custom_imports = dict(imports=["mmdet_yolov10"])
default_hooks = dict(setup=dict(type="YOLOv10SetupHook"))

model = dict(train_cfg=dict(assigner=dict(type="ConsistentTaskAlignedAssigner")))
