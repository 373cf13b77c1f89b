_base_ = ["../_base_/model_n.py", "../_base_/coco_recipe.py"]
