_base_ = ["../_base_/model_s.py", "../_base_/coco_recipe.py"]
