_base_ = ["./yolov10_b_coco.py", "../_base_/finetune.py"]
globals().update(_base_.pop("finetune"))

weights = "yolov10b"
