"""Class groups: sets of classes that have their own towers in a DualAssignHead.

Group g's towers follow those of group g - 1 in `cls_towers` and `box_towers`, one for each level.
Every class tower has a row for every class, so a group acts as additional levels, which every
decoder and export already handles. The rows of other groups' classes output ABSENT_LOGIT.
"""

import math
import re
from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence

from torch import Tensor

from yolov10_runtime.classes import match_classes
from yolov10_runtime.errors import WeightsError

from .checkpoint import Checkpoint, StateDict, rename_keys

ABSENT_LOGIT = -1000.0  # its sigmoid is exactly 0, not a slow denormal, and it fits float16
_TOWER = re.compile(r"(.*\.(?:box|cls)_towers\.)(\d+)(\..*)")
_MASK_GROUP = re.compile(r"(.*\.mask_branch\.groups\.)(\d+)(\..*)")  # one for all levels


def _get_source_groups(checkpoint: Checkpoint, classes: Sequence[str]) -> list[int | None]:
    """Returns the checkpoint's group of each of `classes`, or None for a class that it lacks."""
    groups, rows = checkpoint.class_groups, match_classes(classes, checkpoint.classes or ())
    return [None if row is None else groups[row] if groups else 0 for row in rows]


def plan_class_groups(
    checkpoint: Checkpoint, classes: Sequence[str], trained_labels: Collection | None = None
) -> tuple[list[int], list[int]]:
    """Groups a model's classes so that each keeps the towers that it has in `checkpoint`.

    Args:
        checkpoint: The initial weights.
        classes: The model's class names.
        trained_labels: The classes that may change. They are separated from the others, and new
            classes from both. With None all may change, and new classes join the largest group.

    Returns:
        Each class's group index, and the indices of the groups that must not change.
    """
    sources = _get_source_groups(checkpoint, classes)
    counts = Counter(source for source in sources if source is not None)
    largest_group = max(counts, key=counts.__getitem__, default=0)
    new_group = largest_group if trained_labels is None else math.inf
    keys = [
        (new_group if source is None else source, trained_labels is None or label in trained_labels)
        for label, source in enumerate(sources)
    ]
    distinct = sorted(set(keys))
    frozen = [index for index, (_, is_trained) in enumerate(distinct) if not is_trained]
    return list(map(distinct.index, keys)), frozen


def _count_levels(state: StateDict, groups: Sequence[int] | None) -> int:
    indices = (int(match[2]) for match in map(_TOWER.fullmatch, state) if match)
    return (max(indices, default=-1) + 1) // (max(groups or [0]) + 1)


def select_group_towers(
    checkpoint: Checkpoint, classes: Sequence[str], groups: Sequence[int] | None, model: StateDict
) -> OrderedDict[str, Tensor]:
    """Returns the checkpoint's state dict, with the towers that each of a model's groups needs.

    Args:
        checkpoint: The initial weights.
        classes: The model's class names.
        groups: Each class's group index in the model; None for one group. A group of new classes
            gets the towers of the checkpoint's first group.
        model: The model's state dict.

    Raises:
        WeightsError: If one group has classes from several of the checkpoint's.
    """
    state, sources = checkpoint.state_dict, _get_source_groups(checkpoint, classes)
    groups = groups or [0] * len(classes)
    level_count = _count_levels(model, groups)
    source_level_count = _count_levels(state, checkpoint.class_groups)
    matches = {name: _TOWER.fullmatch(name) or _MASK_GROUP.fullmatch(name) for name in state}
    towers = {name: match for name, match in matches.items() if match}
    selected = rename_keys(state, (None if name in towers else name for name in state))
    for group in range(max(groups) + 1):
        source, *others = {s for s, g in zip(sources, groups) if g == group} - {None} or {0}
        if others:
            raise WeightsError(
                f"{checkpoint.source} has separate towers for classes that share them in this "
                "model. Set bbox_head.class_groups; mmdet_yolov10.resolve(cfg) does so."
            )
        for name, match in towers.items():
            source_count, count = (
                (source_level_count, level_count) if match.re is _TOWER else (1, 1)
            )
            stored_group, level = divmod(int(match[2]), source_count)
            if stored_group == source:
                selected[f"{match[1]}{group * count + level}{match[3]}"] = state[name]
    return selected
