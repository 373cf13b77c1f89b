# The shared model under the COCO recipe: the base of the configs in mix/.
_base_ = ["./model.py", "./coco_recipe.py"]
