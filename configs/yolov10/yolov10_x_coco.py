_base_ = ["../_base_/model_x.py", "../_base_/coco_recipe_large.py"]
