_base_ = ["../_base_/model_b.py", "../_base_/coco_recipe_medium.py"]
