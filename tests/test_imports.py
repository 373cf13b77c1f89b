"""Imports point one way."""

import ast
import graphlib
import os
from importlib.util import resolve_name

from mmdet_yolov10 import export
from tests.support.common import ROOT, run_python

LAYERS = [
    ["yolov10_runtime"],
    ["patches", "utils"],
    ["weights"],
    ["engine", "evaluation", "datasets", "models", "acceleration"],
    ["config", "deploy", "analysis"],
    ["api"],
    ["cli"],
    ["__init__", "__main__"],
]
LAYER_INDEX = {subpackage: index for index, parts in enumerate(LAYERS) for subpackage in parts}


def iter_imports(package):
    """Yields (importing module, imported name) for each import, also inside functions."""
    for file in (ROOT / package).rglob("*.py"):
        parts = file.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((".".join(parts), alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1]))
                yield from ((".".join(parts), f"{module}.{alias.name}") for alias in node.names)


def get_subpackage(name):
    top, _, rest = name.partition(".")
    return rest.partition(".")[0] if top == "mmdet_yolov10" else top


def test_no_subpackage_imports_a_higher_layer_and_there_is_no_cycle():
    dependencies = {subpackage: set() for subpackage in LAYER_INDEX}
    for importer, imported in iter_imports("mmdet_yolov10"):
        subpackage, dependency = get_subpackage(importer), get_subpackage(imported)
        if dependency != subpackage and imported.startswith(("mmdet_yolov10", "yolov10_runtime")):
            assert LAYER_INDEX[dependency] <= LAYER_INDEX[subpackage], (
                f"{importer} imports {imported}"
            )
            dependencies[subpackage].add(dependency)
    graphlib.TopologicalSorter(dependencies).prepare()
    assert "models" in dependencies["acceleration"] and "acceleration" not in dependencies["models"]


def test_the_runtime_imports_no_training_stack():
    used = {imported.partition(".")[0] for _, imported in iter_imports("yolov10_runtime")}
    assert "numpy" in used and not [name for name in used if name.startswith(("torch", "mm"))]


def test_help_and_usage_errors_import_nothing_heavy():
    code = """
import sys
from yolov10_runtime.cli.command import main
for arguments in (["train", "--help"], ["test", "--cfg-options", "a"], ["predict"], ["--version"]):
    try:
        main(arguments)
    except SystemExit as error:
        print("status", error.code)
print({"numpy", "cv2", "torch", "mmengine"} & set(sys.modules))
"""
    lines = run_python(code).stdout.splitlines()
    assert [line[-1] for line in lines if line.startswith("status")] == list("0220")
    assert lines[-1] == "set()"


def test_without_torch_an_export_runs_and_train_names_the_missing_extra(learned, tmp_path):
    file = export(learned.best, out=tmp_path / "model.onnx")
    code = f"""
import importlib.util, sys
find = importlib.util.find_spec
importlib.util.find_spec = lambda name, *rest: None if name == "torch" else find(name, *rest)
from yolov10_runtime.cli.command import main
images = {str(learned.work_dir.parent / "data/val2017")!r}
print(main(["predict", {str(file)!r}, images]), main(["train", "any"]), "torch" in sys.modules)
"""
    result = run_python(code, cwd=tmp_path, env=dict(os.environ, PYTHONPATH=str(ROOT)))
    assert result.stdout.splitlines()[-1] == "0 1 False" and "[standalone]" in result.stderr
