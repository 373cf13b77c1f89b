import inspect
import json
import re
import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmengine.config import Config

from mmdet_yolov10 import YOLOv10Inferencer, export
from mmdet_yolov10.models.build import build_model
from tests.support.common import (
    NARROW_MODEL,
    NO_PLOTS,
    ROOT,
    build_batch,
    load_onnx_graph,
    read_log,
    run_command,
    write_relabelled_copy,
)
from tests.support.masks import compute_mask_iou
from yolov10_runtime.media.images import read_image


def read_snippets(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.S)


@pytest.mark.parametrize("index", range(len(read_snippets("mixing.md"))))
def test_mixing_snippets_train(index, tmp_path):
    torch.manual_seed(0)
    (tmp_path / "snippet.py").write_text(read_snippets("mixing.md")[index])
    model = build_model(Config.fromfile(tmp_path / "snippet.py").model)
    data = model.data_preprocessor(build_batch([[[8, 8, 56, 50, 1]], []]), True)
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-4), []
    for _ in range(4):
        losses.append(model.parse_losses(model(**data, mode="loss"))[0])
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]


def list_anchors(page):
    headings = re.findall(
        r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S), re.M
    )
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda page: page.name
)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            assert anchor in list_anchors(target), f"{file}#{anchor}"


def test_the_custom_block_example_runs(shapes, seeded_n, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, text in zip(("my_parts.py", "my_config.py"), read_snippets("mmdetection.md")):
        Path(name).write_text(text)
    page = (ROOT / "docs/mmdetection.md").read_text("utf-8")
    extra_flags = dict(
        train=f" --weights {seeded_n} --epochs 1 --imgsz 64 --cfg-options {NO_PLOTS}"
    )
    for command, rest in re.findall(r"^python tools/(\w+)\.py (.*)", page, re.M):
        rest = rest.replace("path/to/dataset", str(shapes)) + extra_flags.get(command, "")
        assert run_command(command, *rest.replace("photos/", str(shapes / "val2017")).split()) == 0
    assert "backbone.stage3" in read_log("run")
    assert len(list(Path("work_dirs/predictions/preds").glob("*.json"))) == 4
    assert Path("run/model.onnx").is_file()


@pytest.fixture(scope="module")
def reference():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "tools/make_reference.py")))


def test_the_reference_is_current(reference):
    actual = reference.REFERENCE_FILE.read_text("utf-8")
    assert actual == reference.build_reference(), "Run python tools/make_reference.py."


def test_the_reference_has_every_registered_class_and_its_arguments(reference):
    sections = reference.list_registered().values()
    members = {name: member for section in sections for name, member in section.items()}
    sources = "".join(file.read_text("utf-8") for file in (ROOT / "mmdet_yolov10").rglob("*.py"))
    assert len(members) == len(re.findall(r"^@\w+\.register_module\(", sources, re.M))
    undocumented = []
    for name, member in {**members, **dict(reference.iter_api())}.items():
        function = vars(member).get("__init__") if inspect.isclass(member) else member
        parameters = inspect.signature(function).parameters.values() if function else ()
        named = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        words = re.findall(r"\w+", member.__doc__ or "")
        undocumented += [name] * (not words)
        undocumented += [f"{name}: {key}" for key in named if key not in ("self", *words)]
    assert not undocumented


def test_the_next_round_commands_run(learned, shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(learned.work_dir, "run")
    shutil.copytree(shapes, "path/to/dataset")
    shutil.copytree(learned.work_dir.parent / "data/val2017", "images")
    write_relabelled_copy(shapes, Path("path/to/new_class"), dict(disc="coin"))
    options = [NO_PLOTS, *(f"{key}={value}" for key, value in NARROW_MODEL.items())]
    extra_flags = dict(train=["--epochs", 1, "--imgsz", 96, "--cfg-options", *options])
    page = (ROOT / "docs/next-round.md").read_text("utf-8")
    for command, rest in re.findall(r"^ *python tools/(\w+)\.py (.*)", page, re.M):
        assert run_command(command, *rest.split(), *extra_flags.get(command, ())) == 0
    comparison = json.loads(Path("work_dirs/compare/comparison.json").read_text())
    assert comparison["overall"]["b"] > comparison["overall"]["a"] - 0.05 > 0.5
    inferencer = YOLOv10Inferencer("run3/model.onnx")
    assert inferencer.class_names == ["disc", "square", "triangle", "coin"]


def test_the_mask_page_runs(learned_masks, shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(shapes, "path/to/dataset")
    shutil.copytree(shapes / "val2017", "images")
    options = [NO_PLOTS, *(f"{key}={value}" for key, value in NARROW_MODEL.items())]
    flags = ["--weights", learned_masks.best, "--epochs", 1, "--imgsz", 96, "--cfg-options"]
    page = (ROOT / "docs/masks.md").read_text("utf-8")
    for command, rest in re.findall(r"^python tools/(\w+)\.py (.*)", page, re.M):
        assert run_command(command, *rest.split(), *[*flags, *options] * (command == "train")) == 0
    namespace = {}
    exec("\n".join(read_snippets("masks.md")), namespace)
    assert namespace["areas"] == namespace["arrays"].sum((1, 2)).tolist() != []

    export("run/best.pth", out="whole.onnx", end_to_end=True)
    image = read_image(min(Path("images").iterdir()))[0].repeat(3, 0).repeat(3, 1)
    outputs = load_onnx_graph("whole.onnx")(image[None, ..., ::-1].copy())
    boxes, *_, coefficients, prototypes, prototype_box = (output[0] for output in outputs)
    pixels, left, top = namespace["decode_mask"](
        boxes[0], coefficients[0], prototypes, prototype_box
    )
    expected = next(YOLOv10Inferencer("run/model.onnx").stream(image)).masks[0]
    actual = np.zeros_like(expected)
    actual[top : top + len(pixels), left : left + pixels.shape[1]] = pixels
    assert compute_mask_iou(actual, expected) > 0.98
