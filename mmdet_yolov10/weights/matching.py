"""Matches a checkpoint's tensors to a model's, and transfers class weights by class name."""

import re
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from yolov10_runtime.classes import match_classes
from yolov10_runtime.errors import WeightsError, format_truncated_list

from .checkpoint import Checkpoint, StateDict, rename_keys
from .class_groups import ABSENT_LOGIT, select_group_towers

MIN_MATCHED_FRACTION = 0.25
# The last layer of DualAssignHead's class towers, and of MMDetection's common heads.
_CLASS_PARAMETER = re.compile(r"(cls_towers\.\d+\.\d+|[a-z]+_cls(\.\d+)?|fc_reg)\.(weight|bias)$")
_TOP_DOWN = re.compile(r"neck\.(?:\d+\.)?top_down\.(\d+)\.")
_PER_LEVEL_MODULE = re.compile(
    r"^(neck\.(?:downsample|bottom_up|equalise)|.*\.(?:box|cls)_towers)\.(\d+)"
)
_OPTIONAL = re.compile(r"num_batches_tracked$|data_preprocessor\.")
_HEAD_PART = re.compile(r"bbox_head\.(one2many|one2one|criterion)\.")


class StateDictMatch(NamedTuple):
    """The result of comparing a checkpoint's tensors with a model's, by name and shape."""

    matched: OrderedDict[str, Tensor]  # the checkpoint's tensors that the model can load
    missing: list[str]  # names that only the model has
    reshaped: dict[str, str]  # for each name whose shapes differ, a description of both
    unused: list[str]  # names that only the checkpoint has
    matched_fraction: float  # of the values in the checkpoint or the model, whichever has fewer

    def describe_mismatches(self) -> list[str]:
        """Returns one line each for the missing, reshaped and unused tensors, if there are any."""
        kinds = {
            "are missing from the weights": _list_layer_names(self.missing),
            "have another shape": [f"{name} {shapes}" for name, shapes in self.reshaped.items()],
            "are not in the model": _list_layer_names(self.unused),
        }
        counts = map(len, (self.missing, self.reshaped, self.unused))
        return [
            f"{count} tensors {kind}: {format_truncated_list(names, 6)}"
            for count, (kind, names) in zip(counts, kinds.items())
            if count
        ]

    def validate(self, source: str, strict: bool) -> None:
        """Raises WeightsError if too few values match or, if `strict`, on any mismatch."""
        if self.matched_fraction < MIN_MATCHED_FRACTION or (strict and self.describe_mismatches()):
            raise WeightsError(
                f"{source} does not fit the model: {'; '.join(self.describe_mismatches())}. "
                "Use the config of the scale and the classes that these weights were trained with."
            )


def _list_layer_names(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(".".join(name.split(".")[:-1][:4]) or name for name in names))


def select_prefix(state: StateDict, prefix: str) -> OrderedDict[str, Tensor]:
    """Returns the tensors and metadata of the submodule `prefix`, with that prefix removed."""
    part = prefix.removesuffix(".")
    selected = rename_keys(
        state, (name[len(part) + 1 :] * name.startswith(f"{part}.") for name in state)
    )
    vars(selected)["_metadata"] = {"": getattr(state, "_metadata", {}).get(part, {})}
    return selected


def remap_state_dict_keys(state: StateDict, expected: StateDict) -> OrderedDict[str, Tensor]:
    """Renames a checkpoint's tensors for a model that has other levels or a list of necks.

    Args:
        state: The checkpoint's state dict.
        expected: The model's state dict.

    Returns:
        A new state dict, without the head branches and loss buffers that the model lacks.
    """

    def count_top_down_stages(names: Iterable[str]) -> int:
        return max((int(match[1]) + 1 for match in map(_TOP_DOWN.match, names) if match), default=0)

    parts = {match[1] for match in map(_HEAD_PART.match, expected) if match}
    neck = "neck.0." if "neck.0.top_down.0.entry.conv.weight" in expected else "neck."

    def remap_name(name: str, shift: int) -> str | None:
        if parts and (match := _HEAD_PART.match(name)) and match[1] not in parts:
            return None
        name = _PER_LEVEL_MODULE.sub(lambda match: f"{match[1]}.{int(match[2]) + shift}", name)
        return re.sub(r"^neck\.(?!\d)", neck, name)

    # Each extra top-down stage adds a finer level, which shifts the other level indices by one.
    shifts = dict.fromkeys([0, count_top_down_stages(expected) - count_top_down_stages(state)])
    candidates = [
        rename_keys(state, (remap_name(name, shift) for name in state)) for shift in shifts
    ]
    if len(candidates) == 1:
        return candidates[0]
    return max(candidates, key=lambda state: match_state_dict(expected, state).matched_fraction)


def match_state_dict(expected: StateDict, actual: StateDict) -> StateDictMatch:
    """Compares the model's state dict `expected` with a checkpoint's, by name and shape."""

    def count_values(state: StateDict) -> int:
        return sum(tensor.numel() for tensor in state.values() if isinstance(tensor, Tensor))

    def filter_required(names: Iterable[str]) -> list[str]:
        return [name for name in names if not _OPTIONAL.search(name)]

    shapes = {
        name: (tuple(actual[name].shape), tuple(tensor.shape))
        for name, tensor in expected.items()
        if isinstance(tensor, Tensor) and name in actual and actual[name].shape != tensor.shape
    }
    matched = rename_keys(
        actual, (name if name in expected and name not in shapes else None for name in actual)
    )
    min_value_count = min(count_values(actual), count_values(expected))
    fraction = count_values(matched) / min_value_count if min_value_count else float(not expected)
    return StateDictMatch(
        matched,
        missing=filter_required(name for name in expected if name not in actual),
        reshaped={
            name: "is {} in the weights and {} in the model".format(*shapes[name])
            for name in filter_required(shapes)
        },
        unused=filter_required(name for name in actual if name not in expected),
        matched_fraction=fraction,
    )


def load_strictly(model: nn.Module, state: StateDict, source: str) -> None:
    """Loads `state` into `model`, after `remap_state_dict_keys`.

    Raises:
        WeightsError: If a tensor is missing, unexpected or of another shape. It names `source`.
    """
    expected = model.state_dict()
    match = match_state_dict(expected, remap_state_dict_keys(state, expected))
    match.validate(source, strict=True)
    model.load_state_dict(match.matched, strict=False)


def transfer_class_weights(
    state: dict[str, Tensor],
    initial_state: Mapping[str, Tensor],
    source_classes: Sequence[str] | None,
    target_classes: Sequence[str],
    is_same_layout: bool = True,
) -> list[str]:
    """Reorders the rows of the classification layers in `state` by class name, in place.

    Args:
        state: The checkpoint's tensors, under the model's names.
        initial_state: The model's state dict, which supplies the rows of new classes.
        source_classes: The checkpoint's class names, or None if they are unknown.
        target_classes: The model's class names.
        is_same_layout: Whether the model and the checkpoint have the same class groups.

    Returns:
        The names of the target classes whose rows keep their initial values.
    """
    source_rows = match_classes(target_classes, source_classes or ())
    if is_same_layout and source_classes and source_rows == list(range(len(source_classes))):
        return []
    changed = False
    for name, initial in initial_state.items():
        if not _CLASS_PARAMETER.search(name) or name.startswith("rpn_head") or name not in state:
            continue
        stored = state[name]
        if stored.shape[1:] != initial.shape[1:] or (
            source_classes is None and stored.shape == initial.shape
        ):
            continue
        state[name], changed = initial.detach().cpu().clone(), True
        if len(initial) == len(target_classes) and len(stored) == len(source_classes or ()):
            biases = initial_state.get(f"{name.rpartition('.')[0]}.bias", initial).tolist()
            for row, source in enumerate(source_rows):
                if source is not None and biases[row] != ABSENT_LOGIT:
                    state[name][row] = stored[source]
        else:  # an MMDetection head with several rows per class
            source_rows = [None] * len(target_classes)
    if not changed:
        return []
    return [name for name, source in zip(target_classes, source_rows) if source is None]


class WeightTransfer(NamedTuple):
    """A checkpoint's weights, aligned to a model."""

    state_dict: OrderedDict[str, Tensor]  # complete: the model's values fill the gaps
    source_state: StateDict  # the checkpoint's tensors under the model's names, with its classes
    source_classes: Sequence[str] | None
    new_classes: list[str]  # the model's classes that the checkpoint lacks
    known_labels: list[int]  # the model's classes that the checkpoint has, by name
    is_complete: bool  # whether the checkpoint has every layer of the model
    lacks_only_masks: bool  # whether it has every layer but the mask branch's
    mismatches: list[str]  # one line for each kind of tensor that was not transferred


def transfer_weights(
    checkpoint: Checkpoint,
    initial_state: StateDict,
    classes: Sequence[str] | None,
    class_groups: Sequence[int] | None = None,
) -> WeightTransfer:
    """Aligns a checkpoint to a model, whose class rows are matched by name.

    Args:
        checkpoint: The weights to transfer.
        initial_state: The model's state dict.
        classes: The model's class names, or None to match class layers by shape alone.
        class_groups: Each class's group index in the model, if it has several groups.

    Returns:
        A complete state dict for the model, and a description of what was not transferred.

    Raises:
        WeightsError: If less than MIN_MATCHED_FRACTION of the values match.
    """
    source_state, new_classes, known = checkpoint.state_dict, [], checkpoint.classes
    if classes and (class_groups or checkpoint.class_groups):
        source_state = select_group_towers(checkpoint, classes, class_groups, initial_state)
    source_state = remap_state_dict_keys(source_state, initial_state)
    state = rename_keys(source_state, source_state)
    if classes:
        is_same_layout = class_groups == checkpoint.class_groups
        new_classes = transfer_class_weights(state, initial_state, known, classes, is_same_layout)
    source_rows = match_classes(classes or (), known or ())
    known_labels = [label for label, row in enumerate(source_rows) if row is not None]
    match = match_state_dict(initial_state, state)
    match.validate(checkpoint.source, strict=False)
    match.matched.update(item for item in initial_state.items() if item[0] not in match.matched)
    mismatches = match.describe_mismatches()
    if new_classes:
        mismatches.insert(0, f"there are no class rows for {format_truncated_list(new_classes)}")
    absent = [*match.missing, *match.reshaped]
    lacks_only_masks = bool(absent) and all(".mask_branch." in name for name in absent)
    labels = (known, new_classes, known_labels)
    return WeightTransfer(
        match.matched, source_state, *labels, not absent, lacks_only_masks, mismatches
    )
