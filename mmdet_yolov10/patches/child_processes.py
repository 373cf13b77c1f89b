"""Applies the patches in spawned processes, such as data loader workers on Windows.

A spawned process imports only what it unpickles, and mmdet's datasets and metrics cannot be
imported without the patches. The child runs this file first, so it uses only the standard library.
"""

import importlib
import importlib.util
import runpy
import sys
from importlib.machinery import ModuleSpec
from multiprocessing import spawn
from typing import Any

_CHILD_RUN_NAME = "mmdet_yolov10_child_process"


class _PluginImporter:
    """Imports the plugin right after `mmdet`. Other child processes do not import it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "mmdet":
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        execute_mmdet = spec.loader.exec_module

        def execute_with_plugin(module: Any) -> None:
            execute_mmdet(module)
            importlib.import_module("mmdet_yolov10")

        spec.loader.exec_module = execute_with_plugin
        return spec


class _RunThisFile:
    def __reduce__(self) -> tuple:
        # By path: the child unpickles this before it has the parent's sys.path.
        return runpy.run_path, (__file__, None, _CHILD_RUN_NAME)


def install() -> None:
    """Adds this file to the data that multiprocessing sends to each spawned child."""
    get_builtin_data = spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        return dict(get_builtin_data(name), mmdet_yolov10=_RunThisFile())

    spawn.get_preparation_data = get_preparation_data


if __name__ == _CHILD_RUN_NAME:
    sys.meta_path.insert(0, _PluginImporter())
