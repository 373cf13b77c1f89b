"""Lets mmdet's analyze_results.py find the loading transforms of the plugin's pipelines."""

from typing import Any


def install() -> None:
    """Makes `get_loading_pipeline` return builtin loaders in place of YOLOv10LoadImage."""
    import mmdet.datasets  # importable only after host_check

    from ..utils.config_tree import is_type

    get_builtin_pipeline = mmdet.datasets.get_loading_pipeline

    def get_loading_pipeline(pipeline: list[dict]) -> Any:
        if any(is_type(transform, "YOLOv10LoadImage") for transform in pipeline):
            return [dict(type="LoadImageFromFile"), dict(type="LoadAnnotations")]
        return get_builtin_pipeline(pipeline)

    mmdet.datasets.get_loading_pipeline = get_loading_pipeline
