"""Horizontal flipping: its setting, and the classes whose meaning it would change."""

import re
from collections.abc import Sequence

from mmengine.config import Config

from yolov10_runtime.errors import ConfigError, format_truncated_list

from ..utils.config_tree import find_config_dicts
from .context import ResolveContext

_DIRECTION_WORDS = {
    *("left", "right", "east", "west", "lhs", "rhs", "cw", "ccw", "clockwise", "anticlockwise"),
    *("counterclockwise", "links", "rechts", "gauche", "droite", "izquierda", "derecha"),
    *("izquierdo", "derecho", "esquerda", "direita", "sinistra", "destra"),
}
_DIRECTION_PATTERN = re.compile(
    "[左右←→]|왼|오른|лев(ый|ая|о)|прав(ый|ая|о)|^(left|right)|(turn|arrow|keep)(left|right)"
)
_MIRRORED_PAIRS = ("bd", "pq", "<>", "()", "[]", "{}", "/\\")
_PROBABILITY_KEYS = dict(YOLOv10Mosaic="flip", RandomFlip="prob")


def find_chiral_classes(classes: Sequence[str]) -> list[str]:
    """Returns the names in `classes` that imply a side or direction, such as "arrow_left"."""
    words = {
        name: tuple(map(str.lower, re.findall(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*", name)))
        for name in classes
    }
    word_sequences = set(words.values())

    def is_chiral(name: str) -> bool:
        swapped = tuple(dict(l="r", r="l").get(word, word) for word in words[name])  # eye_L, eye_R
        return bool(
            _DIRECTION_WORDS.intersection(words[name])
            or _DIRECTION_PATTERN.search(name.lower())
            or (len(swapped) > 1 and swapped != words[name] and swapped in word_sequences)
            or any(name in tuple(pair) and set(pair) <= set(classes) for pair in _MIRRORED_PAIRS)
        )

    return list(filter(is_chiral, classes))


def _find_flip_transforms(cfg: Config) -> list[tuple[dict, str]]:
    """Returns each training transform that flips, with the key of its probability."""
    return [
        (transform, key)
        for type_name, key in _PROBABILITY_KEYS.items()
        for transform in find_config_dicts(cfg, ["train_dataloader", "custom_hooks"], type_name)
    ]


def set_flip(cfg: Config, flip: bool | float) -> None:
    """Sets the flip probability of the training transforms in `cfg`; True means 0.5."""
    if not isinstance(flip, int | float) or not 0 <= flip <= 1:
        raise ConfigError(f"flip must be True, False or a probability, got {flip!r}.")
    for transform, key in _find_flip_transforms(cfg):
        transform[key] = 0.5 if flip is True else float(flip)


def disable_unsafe_flip(context: ResolveContext) -> None:
    """Disables flipping in a new run with chiral classes, unless the user has configured it."""
    if context.is_flip_configured or context.is_resuming:
        return
    is_enabled = any(transform.get(key, 1) for transform, key in _find_flip_transforms(context.cfg))
    if is_enabled and (chiral := find_chiral_classes(context.data_classes)):
        set_flip(context.cfg, False)
        names = format_truncated_list(chiral)
        context.changes.warn(f"Flipping is off, as it would confuse {names}. --flip enables it.")
