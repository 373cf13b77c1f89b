import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mmdet_yolov10.acceleration.cuda import graphs

_READ_BACKS = ("_local_scalar_dense", "nonzero", "is_nonzero", "equal", "masked_select", "_unique2")


class OperatorRecorder(TorchDispatchMode):
    """Records each operator with its very tensors and constants, as a capture does."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator._schema.name.removeprefix("aten::") in _READ_BACKS:
            raise graphs.CaptureError(f"{operator} reads a value back")
        result = operator(*args, **kwargs or {})
        if operator.namespace == "aten":
            # Aliases, so that autograd cannot adopt a recorded tensor as a gradient.
            self.calls.append(
                (operator, *tree_map_only(torch.Tensor, _alias, (args, kwargs or {}, result)))
            )
        return result

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, recorded in self.calls:
            result = operator(*args, **kwargs)
            for target, source in zip(tree_leaves(recorded), tree_leaves(result)):
                if torch.is_tensor(target) and target.data_ptr() != source.data_ptr():
                    target.copy_(source)


def _alias(tensor):
    return tensor.detach()


class EmulatedGraphPool:
    """Stands in for CUDA graphs on a CPU: a replay runs no Python of the captured function."""

    def __init__(self, device):
        pass

    def capture(self, function):
        function()
        with OperatorRecorder() as recorder:
            outputs = function()
        return graphs.Graph(recorder.replay, outputs)


@pytest.fixture
def device(reveal_gpu, monkeypatch):
    """A GPU, or else the CPU with emulated graphs."""
    if reveal_gpu(monkeypatch):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        return torch.device("cuda", 0)
    monkeypatch.setattr(graphs, "supports_graphs", lambda device: True)
    monkeypatch.setattr(graphs, "GraphPool", EmulatedGraphPool)
    return torch.device("cpu")


@pytest.fixture
def gpu(reveal_gpu, monkeypatch):
    if not reveal_gpu(monkeypatch):
        pytest.skip("needs a GPU")
    return torch.device("cuda", 0)


@pytest.fixture
def operator_recorder():
    return OperatorRecorder
