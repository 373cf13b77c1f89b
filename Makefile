# For another interpreter, name its environment too: make test PYTHON=python3.15 VENV=.venv315
PYTHON ?=
VENV ?= .venv
SCRIPTS := $(if $(filter Windows_NT,$(OS)),Scripts,bin)
BIN := $(VENV)/$(SCRIPTS)
DEMO := work_dirs/demo

.PHONY: demo test lint test-hosts

demo: $(VENV)/.standalone
	rm -rf $(DEMO)/train $(DEMO)/detections
	$(BIN)/python tools/make_shapes.py $(DEMO)/data
	$(BIN)/python tools/train.py yolov10_n_demo --work-dir $(DEMO)/train
	$(BIN)/python tools/test.py yolov10_n_demo $(DEMO)/train/best.pth \
		--work-dir $(DEMO)/test --show-dir $(DEMO)/detections
	@$(BIN)/python -c "import json; metrics = json.load(open('$(DEMO)/test/metrics.json', 'rb')); \
		print('mAP %.3f; the detections are drawn in $(DEMO)/detections' % metrics['coco/bbox_mAP'])"

# The models in the tests are small, so processes gain more than threads do.
test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Builds mmcv's ops from source, so it needs a C++ compiler and is not part of CI.
test-hosts: $(VENV)-compiled/pyvenv.cfg
	bash tools/test_compiled_host.sh $(VENV)-compiled/$(SCRIPTS)

.PRECIOUS: %/pyvenv.cfg
%/pyvenv.cfg:
	$(if $(PYTHON),$(PYTHON) -m venv,bash tools/create_venv.sh) $*

# $(VENV)/.NAME records that the extra NAME is installed. mmengine brings opencv-python, which cannot
# start on a server without libGL; the headless build can.
$(VENV)/.standalone $(VENV)/.dev: $(VENV)/.%: pyproject.toml setup.py | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	$(BIN)/python -c "import cv2" 2>/dev/null || { \
		$(BIN)/python -m pip uninstall --quiet --yes opencv-python && \
		$(BIN)/python -m pip install --quiet --force-reinstall --no-deps opencv-python-headless; }
	touch $@
