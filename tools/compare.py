import sys

from yolov10_runtime.cli.command import main

if __name__ == "__main__":
    sys.exit(main(["compare", *sys.argv[1:]]))
