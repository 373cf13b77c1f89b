"""An in-place update, such as an optimiser step, as a CUDA graph with variable scalars."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from mmengine.logging import print_log
from torch import Tensor

from . import graphs
from .graphs import CaptureError, Graph, Outputs, flatten_tensors, preserve_state, validate_outputs

_STABLE_CALLS = 3  # a setting that changes more often, as momentum does in warm-up, is not captured
_TOLERANCE = 1e-2  # of the change, which is a difference of nearly equal numbers


class CapturedUpdate:
    """Runs `update` eagerly until its constants are stable, and from then on as a graph.

    Args:
        name: for the log line that says why it stays eager.
        update: takes the scalars, as floats or as 0-dimensional tensors.
        get_state: returns every tensor that `update` changes, in named groups. The first group
            is what it is for, such as the parameters.
    """

    def __init__(
        self,
        name: str,
        update: Callable[[Sequence[Any]], Outputs],
        get_state: Callable[[], dict[str, list[Tensor]]],
        device: torch.device,
    ) -> None:
        self.name, self.update, self.get_state, self.device = name, update, get_state, device
        self.graph: Graph | None = None
        self._constants: Hashable = None
        self._stable_calls, self._has_failed = 0, False

    def __call__(self, scalars: Sequence[float], constants: Hashable = None) -> Outputs:
        """`constants` holds every other Python value that `update` reads. Returns new tensors."""
        if constants != self._constants:
            self._constants, self._stable_calls, self.graph = constants, 0, None
        self._stable_calls += 1
        if not (self.graph or self._has_failed) and self._stable_calls > _STABLE_CALLS:
            try:
                self.graph = self._capture(scalars)
            except CaptureError as error:
                self._has_failed = True
                print_log(f"{self.name} runs without a CUDA graph: {error}.", "current")
        if not self.graph:
            return self.update(scalars)
        self._scalars.copy_(torch.tensor(scalars), non_blocking=True)
        self.graph.replay()
        return {name: output.clone() for name, output in self.graph.outputs.items()}

    @torch.no_grad()
    def _capture(self, scalars: Sequence[float]) -> Graph | None:
        """None if this update changes nothing or is not finite, and so cannot be compared."""
        groups = {name: tensors for name, tensors in self.get_state().items() if tensors}
        state = [tensor for tensors in groups.values() for tensor in tensors]
        self._scalars = torch.tensor(scalars, dtype=torch.float32, device=self.device)
        initial = {name: flatten_tensors(tensors) for name, tensors in groups.items()}

        def measure_changes(run: Callable[[], object]) -> Outputs:
            with preserve_state(state, self.device):
                run()
                return {name: flatten_tensors(groups[name]) - initial[name] for name in groups}

        expected = measure_changes(lambda: self.update(scalars))
        if not 0 < next(iter(expected.values())).norm() < torch.inf:
            return None
        with preserve_state(state, self.device):
            pool = graphs.GraphPool(self.device)
            graph = pool.capture(lambda: self.update(self._scalars.unbind()))
        validate_outputs(measure_changes(graph.replay), expected, dict.fromkeys(groups, _TOLERANCE))
        return graph
