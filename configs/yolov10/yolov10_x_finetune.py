_base_ = ["./yolov10_x_coco.py", "../_base_/finetune.py"]
globals().update(_base_.pop("finetune"))

weights = "yolov10x"
