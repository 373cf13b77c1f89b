import sys

from yolov10_runtime.cli.command import main

if __name__ == "__main__":
    sys.exit(main(["predict", *sys.argv[1:]]))
