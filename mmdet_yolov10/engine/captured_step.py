"""The training step as a CUDA graph: network, assignment, loss and backward pass."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from mmengine.dist import all_gather_object, get_world_size
from mmengine.logging import print_log
from mmengine.model import MMDistributedDataParallel
from torch import Tensor, nn

from ..acceleration.cuda import graphs
from ..acceleration.cuda.capturability import ModelSnapshot, find_capture_obstacle
from ..acceleration.cuda.graphs import CaptureError, Graph, MismatchError, Outputs
from ..acceleration.cuda.padded_labels import Capacity, PaddedLabels
from ..models import DualAssignHead, DualAssignMaskHead, YOLOv10Detector
from ..models.head.dual_assign import get_supervision
from ..utils.wrappers import unwrap_model
from .optim import YOLOv10OptimWrapper

MAX_INPUT_SHAPES = 3  # the usual batch, an epoch's last one, and one more
MAX_MODEL_CHANGES = 8
_MAX_MISMATCHES = 3  # in a row; rounding can break one batch's tie in assignment another way
_MAX_QUEUED_STEPS = 2
_HEAD_CLASSES = (DualAssignHead, DualAssignMaskHead)
# The backward pass adds in reduced precision and in no fixed order.
_TOLERANCES, _LOSS_TOLERANCE = dict(gradients=5e-2, statistics=1e-3), 5e-3


def find_step_obstacle(model: Any, wrapper: Any) -> str | None:
    """Returns the reason why `model.train_step` cannot be captured, on any rank."""
    detector, reason = unwrap_model(model), None
    if type(wrapper) is not YOLOv10OptimWrapper:
        reason = f"optim_wrapper is {type(wrapper).__name__}, not YOLOv10OptimWrapper"
    elif type(detector) is not YOLOv10Detector or type(detector.bbox_head) not in _HEAD_CLASSES:
        reason = "the model is not a YOLOv10Detector with a DualAssignHead"
    elif model is not detector and (
        type(model) is not MMDistributedDataParallel
        or any((model.broadcast_buffers, model.find_unused_parameters, model._comm_hooks))
    ):
        reason = "the model's distributed wrapper has settings other than the defaults"
    return next(filter(None, all_gather_object(reason or find_capture_obstacle(detector))), None)


def log_eager_reason(reason: object) -> None:
    """Logs the one line that says why training does not use CUDA graphs."""
    print_log(f"Training runs without CUDA graphs: {reason}.", "current")


class _PaddedLosses(nn.Module):
    """The network and its losses as one call, since the mask loss also runs layers."""

    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Tensor, labels: PaddedLabels) -> dict[str, Tensor]:
        outputs = self.detector(images, mode="tensor")
        labels.validate_levels(outputs[0].cls_logits)
        return self.detector.bbox_head.compute_losses(outputs, labels.tables)


class CapturedTrainStep:
    """Does what `model.train_step` does. Preprocessing stays eager, outside the graph.

    There is one graph for each shape of input. Labels are padded to a capacity that only grows.
    Ranks average their gradients in one operation before each optimiser step, whether or not they
    run a graph, so each may capture at its own time.

    Args:
        model: the detector, or its distributed wrapper, for which `find_step_obstacle` is None.
        wrapper: its optimiser wrapper, whose gradients move into one buffer.
    """

    def __init__(self, model: Any, wrapper: YOLOv10OptimWrapper) -> None:
        self.detector, self.wrapper, self.device = unwrap_model(model), wrapper, wrapper.device
        wrapper.guard_statistics(self.detector)
        self.gradients = wrapper.use_graphs()
        self.is_eager = False
        self.graphs: dict[torch.Size, tuple[Graph, Tensor, PaddedLabels]] = {}
        self._pool: graphs.GraphPool | None = None
        self._verified: set[tuple[torch.Size, Capacity]] = set()
        self._capacities: dict[torch.Size, Capacity] = {}
        self._snapshot = ModelSnapshot(self.detector)
        self._model_change_count = self._mismatch_count = 0
        self._queued: deque[torch.cuda.Event] = deque()

    def __call__(self, data_batch: dict) -> dict[str, Tensor]:
        """Trains on one batch. Returns the loss and its terms, 0-dimensional, on the device."""
        wrapper, data = self.wrapper, self.detector.data_preprocessor(data_batch, True)
        images, samples = data["inputs"], data["data_samples"]
        if not self._snapshot.is_current():
            self._follow_model_change()
        if graph := None if self.is_eager else self._prepare_graph(images, samples):
            graph.replay()
            outputs = {name: output.clone() for name, output in graph.outputs.items()}
        else:
            outputs = self._run_eagerly(images, samples)
            self._snapshot = ModelSnapshot(self.detector)  # what a forward pass sets is no change
        wrapper.finite = outputs["finite"]
        wrapper.count_batch()
        if wrapper.should_update():
            if dist.is_initialized():
                dist.all_reduce(self.gradients.values.div_(get_world_size()))
            wrapper.step()
            wrapper.zero_grad()
        self._limit_queue()
        return dict(zip(self._loss_names, outputs["losses"].unbind()))

    def release_graphs(self) -> None:
        """Frees the step graphs and their memory. The next batch captures again."""
        self.graphs, self._pool = {}, None

    def _limit_queue(self) -> None:
        """Each step that waits on the device holds a batch in pinned and in device memory."""
        if self.device.type == "cuda":
            self._queued.append(torch.cuda.current_stream(self.device).record_event())
            if len(self._queued) > _MAX_QUEUED_STEPS:
                self._queued.popleft().synchronize()

    def _follow_model_change(self) -> None:
        self.release_graphs()
        self._verified.clear()
        for parameter in self.gradients.parameters:
            if not parameter.requires_grad:
                parameter.grad = None  # or weight decay and momentum would still move it
        self.gradients = self.wrapper.use_graphs()
        self._model_change_count += 1
        reason = find_capture_obstacle(self.detector)
        if self._model_change_count > MAX_MODEL_CHANGES:
            reason = f"the model's attributes have changed more than {MAX_MODEL_CHANGES} times"
        if reason and not self.is_eager:
            self._fall_back(reason)

    def _fall_back(self, reason: object) -> None:
        self.is_eager = True
        self.release_graphs()
        log_eager_reason(reason)

    def _prepare_graph(self, images: Tensor, samples: Sequence) -> Graph | None:
        """Returns a graph whose inputs hold this batch, or None if the batch must run eagerly."""
        head, shape = self.detector.bbox_head, images.shape
        level_shapes = [[-(-side // stride) for side in shape[2:]] for stride in head.strides]
        targets, unlisted_labels = get_supervision(list(samples))
        tables = head.build_candidate_tables(targets, level_shapes, unlisted_labels)
        capacity = self._capacities[shape] = Capacity.fit(tables, self._capacities.get(shape))
        if len(self._capacities) > MAX_INPUT_SHAPES:
            self._fall_back(f"its batches have more than {MAX_INPUT_SHAPES} shapes")
            return None
        if shape in self.graphs and self.graphs[shape][2].capacity == capacity:
            graph, inputs, labels = self.graphs[shape]
            inputs.copy_(images)
            labels.update(tables)
            return graph
        try:
            return self._capture(images, samples, PaddedLabels(tables, capacity, self.device))
        except CaptureError as error:
            self.release_graphs()
            self._mismatch_count += 1
            if not isinstance(error, MismatchError) or self._mismatch_count >= _MAX_MISMATCHES:
                self._fall_back(error)
            return None

    def _capture(self, images: Tensor, samples: Sequence, labels: PaddedLabels) -> Graph | None:
        """None if the batch is not finite, and so cannot be compared."""
        key, expected = (images.shape, labels.capacity), None
        inputs = images.to(self.wrapper.dtype or images.dtype, copy=True)
        if key not in self._verified:
            self.release_graphs()  # eager execution cannot use their memory
            expected = self._run_isolated(lambda: self._run_eagerly(images, samples))
            self._snapshot = ModelSnapshot(self.detector)
            if not (expected["finite"] and expected["gradients"].isfinite().all()):
                return None
        self._pool = self._pool or graphs.GraphPool(self.device)
        with self._preserve_state():
            graph = self._pool.capture(lambda: self._run_padded(inputs, labels))
        if expected:
            actual = self._run_isolated(lambda: (graph.replay(), graph.outputs)[1])
            tolerances = dict.fromkeys(self._loss_names, _LOSS_TOLERANCE) | _TOLERANCES
            graphs.validate_outputs(actual, expected, tolerances)
            self._verified.add(key)
            self._mismatch_count = 0
        self.graphs[images.shape] = graph, inputs, labels
        return graph

    def _preserve_state(self) -> AbstractContextManager:
        return graphs.preserve_state([self.gradients.values, *self.detector.buffers()], self.device)

    def _run_isolated(self, run: Callable[[], Outputs]) -> Outputs:
        """Returns one batch's outputs, gradients and statistics, and restores the state."""
        with self._preserve_state():
            self.gradients.values.zero_()
            outputs = {name: output.clone() for name, output in run().items()}
            outputs.update(zip(self._loss_names, outputs["losses"]))
            statistics = graphs.flatten_tensors([*self.detector.buffers()])
            return dict(outputs, gradients=self.gradients.values.clone(), statistics=statistics)

    def _run_eagerly(self, images: Tensor, samples: Sequence) -> Outputs:
        self.wrapper.guard_statistics(self.detector)
        with self.wrapper.autocast():
            losses = self.detector(images, samples, mode="loss")
        return self._backpropagate(losses, len(images), Tensor.backward)

    def _run_padded(self, images: Tensor, labels: PaddedLabels) -> Outputs:
        # New leaves: DDP ties the parameters' own autograd nodes to a stream that is not captured.
        leaves = {p: p.detach().requires_grad_() for p in self.gradients.parameters}
        module = _PaddedLosses(self.detector)
        named = {name: leaves.get(p, p.detach()) for name, p in module.named_parameters()}
        self.wrapper.guard_statistics(self.detector)
        with self.wrapper.autocast():
            losses = torch.func.functional_call(module, named, (images, labels))

        def backward(loss: Tensor) -> None:
            self.gradients.add(torch.autograd.grad(loss, list(leaves.values())))

        return self._backpropagate(losses, len(images), backward)

    def _backpropagate(self, losses: dict, image_count: int, backward: Callable) -> Outputs:
        loss, terms = self.detector.parse_losses(losses)
        self._loss_names = list(terms)
        finite = self.wrapper.backpropagate(loss, image_count, backward)
        return dict(losses=torch.stack(list(terms.values())).detach(), finite=finite)
