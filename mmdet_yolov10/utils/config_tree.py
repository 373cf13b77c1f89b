"""Traverses, queries and serializes MMEngine configs."""

import ast
from collections.abc import Iterable, Iterator
from typing import Any

from mmengine.config import Config

from .wrappers import unwrap_datasets

STAGES = ("train", "val", "test")
DATASET_TYPE = "YOLOv10Dataset"
MASK_HEAD_TYPE = "DualAssignMaskHead"
HEAD_TYPES = ("DualAssignHead", MASK_HEAD_TYPE)
SIZED_TRANSFORMS = ("YOLOv10LoadImage", "YOLOv10Mosaic", "YOLOv10Letterbox")


def iter_config_dicts(tree: Any) -> Iterator[Any]:
    """Yields every dict in `tree`, a nested structure of dicts, lists and tuples, parents first."""
    if isinstance(tree, dict):
        yield tree
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        for child in tree:
            yield from iter_config_dicts(child)


def flatten_config(tree: Any, path: tuple = ()) -> dict[tuple, Any]:
    """Flattens a config.

    Args:
        tree: A `Config`, or a nested structure of dicts, lists and tuples.
        path: A prefix for the returned keys.

    Returns:
        Each leaf by its path of keys and indices. A sequence that holds no dict is one leaf.
    """
    if isinstance(tree, Config):
        tree = tree.to_dict()
    if isinstance(tree, list | tuple) and any(iter_config_dicts(tree)):
        tree = dict(enumerate(tree))
    if not isinstance(tree, dict):
        return {path: tree}
    return {
        p: v for key, child in tree.items() for p, v in flatten_config(child, (*path, key)).items()
    }


def is_type(node: Any, *names: str) -> bool:
    """Returns whether `node` is a config whose `type`, without its scope, is one of `names`."""
    node_type = node.get("type", "") if isinstance(node, dict) else ""
    return getattr(node_type, "__name__", node_type).rpartition(".")[2] in names


def find_config_dicts(cfg: Config | dict, keys: Iterable[str], *type_names: str) -> list[Any]:
    """Returns the dicts, at any depth below `keys` of `cfg`, whose type is in `type_names`."""
    nodes = iter_config_dicts([cfg.get(key) for key in keys])
    return [node for node in nodes if is_type(node, *type_names)]


def get_dataset_configs(cfg: Config, stage: str) -> list[Any]:
    """Returns the dataset configs of `stage` ("train", "val" or "test"), without their wrappers."""
    loader = cfg.get(f"{stage}_dataloader")
    return unwrap_datasets(loader.dataset) if loader else []


def get_plugin_datasets(cfg: Config, *stages: str) -> list[Any]:
    """Returns the YOLOv10Dataset configs of `stages`, such as "train", without their wrappers."""
    datasets = (dataset for stage in stages for dataset in get_dataset_configs(cfg, stage))
    return [dataset for dataset in datasets if is_type(dataset, DATASET_TYPE)]


def get_imgsz(cfg: Config | dict, stage: str) -> int | None:
    """Returns the input's long side in `stage`'s pipeline, in pixels, or None if it is unset."""
    for transform in iter_config_dicts(cfg.get(f"{stage}_dataloader")):
        if is_type(transform, *SIZED_TRANSFORMS) and "imgsz" in transform:
            return transform["imgsz"]
        if is_type(transform, "Resize") and isinstance(transform.get("scale"), list | tuple):
            return max(transform["scale"])
    return None


def get_tile(cfg: Config | dict, stage: str) -> int | None:
    """Returns the tile side in `stage`'s pipeline, in source pixels, or None without tiling."""
    transforms = find_config_dicts(cfg, [f"{stage}_dataloader"], *SIZED_TRANSFORMS)
    return next((t["tile"] for t in transforms if isinstance(t.get("tile"), int)), None)


def get_scale(cfg: Config, stage: str) -> tuple[int | None, bool]:
    """Returns the `tile` and `whole_image_pass` that serve all the datasets of `stage`.

    If the datasets differ in scale, these are the first tile and a pass over the whole image.
    """
    key, tile = f"{stage}_dataloader", get_tile(cfg, stage)
    tiles = {get_tile({key: node}, stage) for node in get_dataset_configs(cfg, stage)}
    has_pass = any(node.get("whole_image_pass") for node in iter_config_dicts(cfg.get(key)))
    return tile, bool(tile) and (has_pass or len(tiles) > 1)


def format_config(cfg: Config) -> str:
    """Returns `cfg` as Python source, with `{{` escaped so that MMEngine does not expand it."""
    return cfg.pretty_text.replace("{{", r"\x7b\x7b")


def parse_dumped_config(text: str | bytes | None) -> Config | None:
    """Parses `text` as a dumped config without executing it; returns None if it is not one."""

    class DictCallsToLiterals(ast.NodeTransformer):
        def visit_Call(self, call: ast.Call) -> ast.AST:
            self.generic_visit(call)
            if getattr(call.func, "id", None) != "dict":
                return call
            keys: list = [ast.Constant(keyword.arg) for keyword in call.keywords]
            return call.args[0] if call.args else ast.Dict(keys, [w.value for w in call.keywords])

    try:
        statements = DictCallsToLiterals().visit(ast.parse(text or "")).body
        content = {node.targets[0].id: ast.literal_eval(node.value) for node in statements}
        is_dump = "model" in content and "work_dir" in content and "_base_" not in content
        return Config(content) if is_dump else None
    except (SyntaxError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None
