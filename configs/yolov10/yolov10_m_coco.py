_base_ = ["../_base_/model_m.py", "../_base_/coco_recipe_medium.py"]
