"""A batch's labels in device tensors of fixed sizes, which a CUDA graph can read."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...models.head.candidates import pad_candidate_table
from ...models.head.dual_assign import CandidateTables
from .graphs import CaptureError

_MIN_PADDING_OBJECTS = 64
_MIN_CAPACITY = 256
_HEADROOM = 1.5  # so that later batches seldom need another capture


class Capacity(NamedTuple):
    """The padded sizes of a batch's labels, each a power of two."""

    object_count: int
    per_level: tuple[int, ...]  # (object, anchor) pairs

    @classmethod
    def fit(cls, tables: CandidateTables, current: "Capacity | None") -> "Capacity":
        """Returns `current` if the tables fit in it, and otherwise a larger one."""
        rows = [(len(t.labels) + _MIN_PADDING_OBJECTS, *t.per_level) for t in tables.values()]
        counts = [max(column) for column in zip(*rows)]
        limits = [current.object_count, *current.per_level] if current else [0] * len(counts)
        if current and all(count <= limit for count, limit in zip(counts, limits)):
            return current
        object_count, *per_level = (
            max(1 << int(_HEADROOM * count).bit_length(), limit, _MIN_CAPACITY)
            for count, limit in zip(counts, limits)
        )
        return cls(object_count, tuple(per_level))


class PaddedLabels:
    """Holds `tables`, padded to `capacity`, at fixed addresses on `device`."""

    def __init__(self, tables: CandidateTables, capacity: Capacity, device: torch.device) -> None:
        self.capacity = capacity
        self.tables = {k: pad_candidate_table(t, *capacity).to(device) for k, t in tables.items()}

    def update(self, tables: CandidateTables) -> None:
        """Copies another batch's tables, which must fit the capacity, into `self.tables`."""
        for key, table in tables.items():
            padded = pad_candidate_table(table, *self.capacity)
            for target, source in zip(self.tables[key].tensors.values(), padded.tensors.values()):
                # From pageable memory, a large copy would wait for the previous step.
                target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)

    def validate_levels(self, levels: Sequence[Tensor]) -> None:
        """Raises CaptureError unless the tables index these (batch, C, height, width) maps."""
        sizes = tuple(level.numel() // level.shape[1] for level in levels)
        if any(table.level_sizes != sizes for table in self.tables.values()):
            raise CaptureError("the feature maps' sizes are not the input's divided by the strides")
