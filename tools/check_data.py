import sys

from mmdet_yolov10.cli import main

if __name__ == "__main__":
    sys.exit(main(["check_data", *sys.argv[1:]]))
