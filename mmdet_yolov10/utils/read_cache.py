"""A cache of dataset and checkpoint reads that lasts for the start-up of one job.

MMEngine builds datasets and loads checkpoints from config values, so the resolver cannot pass the
runner what it has read. Both run inside one `cache_reads` block instead.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_CACHE: ContextVar[dict[Hashable, Any] | None] = ContextVar("read_cache", default=None)


@contextmanager
def cache_reads() -> Iterator[None]:
    """Makes `read_once` cache its results inside the block. A nested block shares the cache."""
    cache = _CACHE.get()
    token = _CACHE.set({} if cache is None else cache)
    try:
        yield
    finally:
        _CACHE.reset(token)


def stop_caching_reads() -> None:
    """Frees the cached results, and disables caching for the rest of the enclosing block."""
    if cache := _CACHE.get():
        cache.clear()
    _CACHE.set(None)


def read_once[T](key: Hashable, read: Callable[[], T]) -> T:
    """Calls `read`, at most once for each `key` inside a `cache_reads` block.

    Args:
        key: Identifies the result, such as `("splits", path)`.
        read: Produces the result. An exception that it raises is not cached.

    Returns:
        The result of `read`. It is shared with other callers, so it must not be mutated.
    """
    cache = _CACHE.get()
    if cache is None:
        return read()
    if key not in cache:
        cache[key] = read()
    return cache[key]
