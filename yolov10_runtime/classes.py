"""Matches class names between lists."""

import unicodedata
from collections.abc import Sequence


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).replace("_", " ").casefold()


def merge_classes(known: Sequence[str], names: Sequence[str]) -> list[str]:
    """Returns `known`, followed by each distinct one of `names` that matches none of them."""
    matches = match_classes(names, known)
    return [*known, *dict.fromkeys(name for name, match in zip(names, matches) if match is None)]


def match_classes(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Returns the index in `known` of each of `names`, or None where there is no match.

    An exact match has priority. Otherwise case, underscores and Unicode form are ignored.
    """
    exact = {name: index for index, name in enumerate(known)}
    normalized = {
        _normalize_name(name): index for index, name in enumerate(known) if name not in names
    }
    return [exact.get(name, normalized.get(_normalize_name(name))) for name in names]
