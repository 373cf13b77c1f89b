_base_ = ["../_base_/model_l.py", "../_base_/coco_recipe_large.py"]
