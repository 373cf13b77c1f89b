"""The recipe's optimiser step: a loss summed over images, mixed precision, and NaN skipping."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from mmdet.registry import OPTIM_WRAPPERS
from mmengine.dist import get_world_size
from mmengine.optim import OptimWrapper
from torch import Tensor, nn

from yolov10_runtime.errors import ConfigError

from ...acceleration.cuda.update import CapturedUpdate
from ...utils.precision import get_autocast_dtype
from ...utils.wrappers import unwrap_model
from .gradient_buffer import GradientBuffer


class _BatchNormGuard:
    """Restores running statistics after a non-finite batch, without a device synchronisation."""

    def __init__(self, model: nn.Module) -> None:
        buffers = [b for n, b in model.named_buffers() if n.endswith(("_mean", "_var"))]
        self.statistics = torch.cat([b.flatten() for b in buffers] or [torch.zeros(0)])
        # As views of one tensor, they can all be saved and restored in one operation.
        views = self.statistics.split([buffer.numel() for buffer in buffers] or [0])
        for buffer, view in zip(buffers, views):
            buffer.data = view.view(buffer.shape)
        self.saved = self.statistics.clone()

    def save(self) -> None:
        self.saved.copy_(self.statistics)

    def restore_unless(self, finite: Tensor) -> Tensor:
        """Restore unless `finite` is true and the statistics are finite; return that condition."""
        if self.statistics.numel():
            finite = finite & self.statistics.isfinite().all()
            self.statistics.copy_(torch.where(finite, self.statistics, self.saved))
        return finite


@OPTIM_WRAPPERS.register_module()
class YOLOv10OptimWrapper(OptimWrapper):
    """Minimises the loss times the number of images, over all devices and accumulated batches.

    A step whose loss or gradient is not finite changes neither the parameters nor BatchNorm's
    running statistics.

    Args:
        optimizer: The optimiser, which the constructor builds from its config.
        accumulative_counts: The batches per optimiser step. With None, YOLOv10AccumulationHook
            sets the number.
        clip_grad: The gradient clipping options, as in OptimWrapper, or None.
        amp: The autocast precision: False, True, "bf16", "fp16", or "auto" for mixed precision
            wherever the hardware supports it natively.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        accumulative_counts: int | None = None,
        clip_grad: dict | None = None,
        amp: bool | str = "auto",
    ) -> None:
        super().__init__(optimizer, accumulative_counts or 1, clip_grad)
        self._params = [p for group in optimizer.param_groups for p in group["params"]]
        self.device = self._params[0].device
        self.amp = amp
        self._resumed_scaler_state: dict | None = None
        self._select_precision()
        self._norm_guard: _BatchNormGuard | None = None
        self._image_count = 0
        self.gradients: GradientBuffer | None = None  # once the training step is captured
        self._captured_step: CapturedUpdate | None = None
        self.has_fixed_counts = bool(accumulative_counts)
        self.batches_per_step = accumulative_counts or 1  # batches per optimiser step
        self.pending_batch_count = 0  # batches since the last step
        self.finite = torch.tensor(True)  # whether the latest batch was finite
        self.grad_norm: Tensor | None = None  # of the latest step, before clipping
        if isinstance(optimizer, torch.optim.SGD) and not optimizer.defaults["dampening"]:
            # A fused first step that is skipped would leave these uninitialised.
            for param in self._params:
                optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)

    def initialize_count_status(self, model: nn.Module, init_counts: int, max_counts: int) -> None:
        """Also select the precision for `model`. A runner calls this once, before training."""
        super().initialize_count_status(model, init_counts, max_counts)
        self._select_precision(model)

    def _select_precision(self, model: nn.Module | None = None) -> None:
        """Set the autocast `dtype`, and create a loss scaler for fp16."""
        self.dtype = get_autocast_dtype(self.amp, self.device, model)
        is_scaled = self.dtype == torch.float16
        self._scaler = torch.amp.GradScaler(self.device.type) if is_scaled else None
        self._restore_scaler()

    def _restore_scaler(self) -> None:
        if self._scaler and self._resumed_scaler_state:
            self._scaler.load_state_dict(self._resumed_scaler_state)

    def use_graphs(self) -> GradientBuffer:
        """Keep the gradients at fixed addresses from now on, and capture the optimiser's step.

        Call it again after a parameter's `requires_grad` has changed.

        Returns:
            The buffer that holds the gradients of the trainable parameters.
        """
        self.gradients = GradientBuffer([p for p in self._params if p.requires_grad])
        self._captured_step = CapturedUpdate(
            "The optimiser step", self._update_parameters, self._get_step_state, self.device
        )
        return self.gradients

    def guard_statistics(self, detector: nn.Module) -> None:
        """Save BatchNorm's statistics before a forward pass; the first call reallocates them."""
        self._norm_guard = self._norm_guard or _BatchNormGuard(detector)
        self._norm_guard.save()

    def autocast(self) -> AbstractContextManager:
        """Return the autocast context for a forward pass; a null context in fp32."""
        if not self.dtype:
            return nullcontext()
        # Cached casts would outlive a capture, and each weight is used once anyway.
        return torch.autocast(self.device.type, self.dtype, cache_enabled=not self.gradients)

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        """Run the forward pass of `model` under autocast, and count its images."""
        detector = unwrap_model(model)
        self.guard_statistics(detector)
        counting_hook = detector.register_forward_pre_hook(
            self._record_image_count, with_kwargs=True
        )
        with counting_hook, super().optim_context(model), self.autocast():
            yield

    def _record_image_count(self, module: nn.Module, args: tuple, kwargs: dict) -> None:
        self._image_count = len(args[0] if args else kwargs["inputs"])

    def should_sync(self) -> bool:
        if self.has_fixed_counts:
            return super().should_sync()
        return self.pending_batch_count + 1 >= self.batches_per_step

    def should_update(self) -> bool:
        if self.has_fixed_counts:
            return super().should_update()
        return self.pending_batch_count >= self.batches_per_step

    def scale_loss(self, loss: Tensor) -> Tensor:
        """Multiply the scalar `loss` by the images over all ranks, and by the fp16 loss scale."""
        if not self._image_count:
            raise ConfigError(
                "YOLOv10OptimWrapper counts a batch's images as the model is called: call it "
                "through train_step, or inside optim_context."
            )
        # DDP averages over devices, where the recipe sums.
        loss = loss * (self._image_count * get_world_size())
        return self._scaler.scale(loss) if self._scaler else loss

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        loss.backward(**kwargs)
        self.count_batch()

    def count_batch(self) -> None:
        """Record that the gradients of one more batch have been accumulated."""
        self._inner_count += 1
        self.pending_batch_count += 1

    def backpropagate(
        self, loss: Tensor, image_count: int, backward: Callable[[Tensor], object]
    ) -> Tensor:
        """Call `backward` on the scaled loss, without counting the batch or synchronising.

        Args:
            loss: The unscaled loss, shape ().
            image_count: The number of images in the batch on this rank.
            backward: Accumulates the gradients of the tensor that it receives.

        Returns:
            Whether the loss and BatchNorm's statistics are finite: a bool tensor of shape ().
        """
        self._image_count, finite = image_count, loss.detach().isfinite()
        # A NaN gradient propagates through all-reduce, so that every rank skips the step.
        backward(self.scale_loss(loss * torch.where(finite, 1.0, torch.nan)))
        return self._norm_guard.restore_unless(finite) if self._norm_guard else finite

    def update_params(
        self, loss: Tensor, step_kwargs: dict | None = None, zero_kwargs: dict | None = None
    ) -> None:
        self.finite = self.backpropagate(loss, self._image_count, self.backward)
        if self.should_update():
            self.step(**(step_kwargs or {}))
            self.zero_grad(**(zero_kwargs or {}))

    def step(self, **kwargs: Any) -> None:
        """Clip the gradients and update the parameters, unless a gradient is not finite."""
        groups = self.optimizer.param_groups
        rates = [group["lr"] for group in groups]
        if self._captured_step and not kwargs and self._is_step_capturable():
            options = [[v for k, v in g.items() if k not in ("params", "lr")] for g in groups]
            constants = repr([options, self.clip_grad_kwargs, id(self.optimizer.state)])
            self.grad_norm = self._captured_step(rates, constants)["grad_norm"]
        else:
            self.grad_norm = self._update_parameters(rates, **kwargs)["grad_norm"]
        if not self._scaler:  # a loss scaler overflows routinely while it calibrates
            self.finite = self.finite & self.grad_norm.isfinite()

    def _is_step_capturable(self) -> bool:
        """Return whether the optimiser is a fused torch.optim one without step hooks."""
        optimizer = self.optimizer
        has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        is_builtin = type(optimizer).__module__.startswith("torch.optim.")
        return bool(is_builtin and optimizer.defaults.get("fused") and not has_hooks)

    def _get_step_state(self) -> dict[str, list[Tensor]]:
        """Return every tensor that an optimiser step modifies, in named groups."""
        assert self.gradients
        states = (self.optimizer.state[param] for param in self.gradients.parameters)
        scaler: Any = self._scaler
        return dict(
            parameters=list(self.gradients.parameters),
            moments=[value for state in states for value in state.values() if value is not None],
            gradients=[self.gradients.values],
            scales=[scaler._scale, scaler._growth_tracker] if scaler else [],
        )

    def _update_parameters(self, rates: Sequence[Any], **kwargs: Any) -> dict[str, Tensor]:
        """Unscale, clip and step at each group's rate; return the norm before clipping."""
        for param in self._params:
            # Fused CUDA steps require the parameter's strides.
            if param.grad is not None and param.grad.stride() != param.stride():
                param.grad = torch.empty_like(param).copy_(param.grad)
        if self._scaler:
            self._scaler.unscale_(self.optimizer)
        norm = self._clip_gradients()
        with _override_learning_rates(self.optimizer, rates):
            if self._scaler:
                self._scaler.step(self.optimizer, **kwargs)
                self._scaler.update()
            elif self.optimizer.defaults.get("fused"):
                found_inf = (~norm.isfinite()).float()
                self.optimizer.__dict__.update(grad_scale=None, found_inf=found_inf)
                self.optimizer.step(**kwargs)
            elif norm.isfinite():
                self.optimizer.step(**kwargs)
        return dict(grad_norm=norm)

    def _clip_gradients(self) -> Tensor:
        """Apply `clip_grad`, and return the total gradient norm before clipping."""
        options = dict(self.clip_grad_kwargs or {})
        if "clip_value" in options:
            norm = nn.utils.clip_grad_norm_(self._params, torch.inf)
            self.clip_func(self._params, **options)
            return norm
        return nn.utils.clip_grad_norm_(self._params, **{"max_norm": torch.inf, **options})

    def zero_grad(self, **kwargs: Any) -> None:
        if self.gradients:
            self.gradients.values.zero_()
        else:
            super().zero_grad(**kwargs)
        self.pending_batch_count = 0

    def state_dict(self) -> dict:
        scaler = dict(loss_scaler=self._scaler.state_dict()) if self._scaler else {}
        return {**super().state_dict(), **scaler}

    def load_state_dict(self, state_dict: dict) -> None:
        self._resumed_scaler_state = state_dict.pop("loss_scaler", None)
        self._restore_scaler()
        for saved, group in zip(state_dict["param_groups"], self.optimizer.param_groups):
            saved["fused"] = group.get("fused")  # depends on the current device, not the saved one
        super().load_state_dict(state_dict)


@contextmanager
def _override_learning_rates(
    optimizer: torch.optim.Optimizer, rates: Sequence[Any]
) -> Iterator[None]:
    """If `rates` are tensors, as during graph capture, use them as the groups' learning rates."""
    originals = [dict(group) for group in optimizer.param_groups if torch.is_tensor(rates[0])]
    for group, rate, _ in zip(optimizer.param_groups, rates, originals):
        group["lr"] = rate
        if "capturable" in group and rate.is_cuda:
            group["capturable"] = torch.cuda.is_current_stream_capturing()
    try:
        yield
    finally:
        for group, original in zip(optimizer.param_groups, originals):
            group.update(original)
