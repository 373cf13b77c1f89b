"""Caches yapf's output, which MMEngine recomputes for the same config at every checkpoint."""

from typing import Any


def install() -> None:
    """Wraps MMEngine's `FormatCode` in a cache of one entry."""
    from mmengine.config import config

    format_code = getattr(config, "FormatCode", None)
    if format_code is None:
        return
    cache: dict[str, Any] = {}

    def format_once(text: str, **options: Any) -> Any:
        key = f"{options}{text}"
        if key not in cache:
            cache.clear()
            cache[key] = format_code(text, **options)
        return cache[key]

    config.FormatCode = format_once
