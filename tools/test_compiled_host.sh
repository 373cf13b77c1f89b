#!/usr/bin/env bash
# Usage: test_compiled_host.sh VENV_BIN_DIRECTORY
# Builds mmcv's ops in a virtual environment and installs the package beside them. Then trains,
# resumes and tests outside the checkout: with our command, and with mmdet's own scripts.
set -euo pipefail
checkout="$(cd "$(dirname "$0")/.." && pwd)"
bin="$(cd "$1" && pwd)"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export YOLOV10_CACHE="$scratch/cache"

# mmcv's setup.py needs pkg_resources, which setuptools 82 dropped.
"$bin/pip" install --quiet torch torchvision ninja 'setuptools<82' mmengine==0.10.7 mmdet==3.3.0
if ! "$bin/python" -c 'import torch, mmcv._ext' 2>/dev/null; then
  source_directory="$bin/../mmcv-2.1.0" # kept, so that an interrupted build continues
  if [ ! -d "$source_directory" ]; then
    # pip unpacks the source, and then fails to run its setup.py on this Python.
    TMPDIR="$scratch" "$bin/pip" download --no-clean --no-deps --no-build-isolation \
      --no-binary mmcv mmcv==2.1.0 >download.log 2>&1 || true
    mv pip-download-*/mmcv_* unpacked || { cat download.log >&2; exit 1; }
    # From Python 3.13 on, exec() does not write to locals(); and torch's headers need C++20.
    sed -i -e "s/return locals()\['__version__'\]/return '2.1.0'/" -e 's/std=c++17/std=c++20/' \
      unpacked/setup.py
    mv unpacked "$source_directory"
  fi
  PATH="$bin:$PATH" CFLAGS=-O0 CXXFLAGS=-O0 \
    "$bin/pip" install --quiet --no-build-isolation --force-reinstall --no-deps "$source_directory"
fi
"$bin/python" -c 'import torch, mmcv._ext'
list_host_packages() { "$bin/pip" list --format=freeze 2>/dev/null | grep -iE '^(mm(det|cv|engine)|torch|numpy|opencv)[a-z-]*=='; }
before="$(list_host_packages)"
mkdir source
cp -r "$checkout"/{mmdet_yolov10,yolov10_runtime,configs,setup.py,pyproject.toml,README.md,LICENSE} source
"$bin/pip" install --quiet ./source
[ "$before" = "$(list_host_packages)" ] || { echo "pip install changed the host" >&2; exit 1; }

"$bin/python" "$checkout/tools/make_shapes.py" data --train 8 --val 4
flags=(--data data --imgsz 64 --batch-size 4 --work-dir ours)
"$bin/mmdet-yolov10" train yolov10_n_coco "${flags[@]}" --epochs 1
"$bin/mmdet-yolov10" train yolov10_n_coco "${flags[@]}" --epochs 2 --resume
"$bin/mmdet-yolov10" test yolov10_n_coco ours/epoch_2.pth "${flags[@]}"
grep coco/bbox_mAP ours/metrics.json

site="$("$bin/python" -c 'import site; print(site.getsitepackages()[0])')"
config="$site/mmdet_yolov10/configs/yolov10/yolov10_n_coco.py"
options=(--work-dir stock --cfg-options data=data imgsz=64 batch_size=4 epochs=1)
"$bin/python" "$site/mmdet/.mim/tools/train.py" "$config" "${options[@]}"
"$bin/python" "$site/mmdet/.mim/tools/test.py" "$config" stock/epoch_1.pth "${options[@]}"
grep coco/bbox_mAP stock/metrics.json
