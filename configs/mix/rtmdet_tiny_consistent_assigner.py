# ConsistentTaskAlignedAssigner inside RTMDetHead.
_base_ = "mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py"
custom_imports = dict(imports=["mmdet_yolov10"])
default_hooks = dict(setup=dict(type="YOLOv10SetupHook"))

model = dict(train_cfg=dict(assigner=dict(type="ConsistentTaskAlignedAssigner")))
