# In the paper's table of assignments, this row is the baseline itself.
_base_ = "./ladder_1_yolov8_s.py"
