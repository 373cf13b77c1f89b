"""The allow-list unpickler, through which every pickle is read."""

import codecs
import collections
import pickle
import tarfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np
import torch
from mmengine.config import ConfigDict
from mmengine.logging import HistoryBuffer

from yolov10_runtime.errors import WeightsError


class InertObject:
    """A placeholder that only stores the state of a third-party object, such as a layer."""

    pickled_as = ""
    state: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _get_statistic(owner: object, name: str) -> Any:
    """Replaces getattr; resolves only HistoryBuffer's statistics, which MMEngine pickles so."""
    if owner is HistoryBuffer and name in ("min", "max", "mean", "current"):
        return getattr(HistoryBuffer, name)
    if isinstance(owner, InertObject) or (
        isinstance(owner, type) and issubclass(owner, InertObject)
    ):
        return InertObject()
    raise pickle.UnpicklingError(f"it references the attribute {name!r}, which could run code")


def _create_dtype(code: str, *flags: Any) -> np.dtype:
    dtype = np.dtype(code, copy=True)
    if dtype.kind not in "biufcSU":
        raise pickle.UnpicklingError("it contains an array of Python objects")
    return dtype


def _rebuild_without_subclass(rebuild: Any, cls: object, arguments: tuple, *state: object) -> Any:
    return rebuild(*arguments)  # `rebuild` is itself from the allow-list


def _encode_latin1(text: str, encoding: str) -> bytes:
    return codecs.latin_1_encode(text)[0]


_BUILTINS = (set, frozenset, list, dict, tuple, int, float, complex, slice, range, bytes, bytearray)
_NUMPY = {
    "multiarray._reconstruct": lambda *args: np.empty(0),  # the state that follows fills it
    "multiarray.scalar": lambda dtype, data: np.frombuffer(data, dtype)[0],
    "numeric._frombuffer": lambda data, dtype, shape, order: np.frombuffer(data, dtype).reshape(
        shape, order=order
    ),
}
_ALLOWED: dict[str, Any] = {
    **{f"builtins.{cls.__name__}": cls for cls in _BUILTINS},
    **{
        f"collections.{name}": getattr(collections, name)
        for name in ("OrderedDict", "defaultdict", "Counter", "deque")
    },
    **{f"numpy.{core}.{name}": f for core in ("core", "_core") for name, f in _NUMPY.items()},
    **{f"torch.{name}": v for name, v in vars(torch).items() if isinstance(v, torch.dtype)},
    "builtins.getattr": _get_statistic,
    "_codecs.encode": _encode_latin1,
    "numpy.dtype": _create_dtype,
    "numpy.ndarray": InertObject,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "torch._utils._rebuild_tensor": torch._utils._rebuild_tensor,
    "torch._utils._rebuild_tensor_v3": torch._utils._rebuild_tensor_v3,
    "torch._tensor._rebuild_from_type_v2": _rebuild_without_subclass,
    "torch._tensor._rebuild_from_type": _rebuild_without_subclass,
    "torch.Tensor": InertObject,  # appears only as that subclass argument
    "torch.nn.parameter.Parameter": lambda data, *rest: data,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_parameter": lambda data, *rest: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *rest: data,
    "mmengine.config.config.ConfigDict": ConfigDict,
    "mmengine.logging.history_buffer.HistoryBuffer": HistoryBuffer,
    **{
        f"mmengine.logging.history_buffer.HistoryBuffer.{name}": getattr(HistoryBuffer, name)
        for name in ("min", "max", "mean", "current")
    },
}
_INERT_PREFIXES = (
    "ultralytics.",
    "torch.nn.",
    "torchvision.transforms.",
    "pathlib.",
    "datetime.",
    "argparse.Namespace",
    "types.SimpleNamespace",
    "dill._dill._load_type",
    "__main__.",
)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        path = f"{'builtins' if module == '__builtin__' else module}.{name}"
        path = path.replace("builtins.long", "builtins.int")
        if path in _ALLOWED:
            return _ALLOWED[path]
        if path.startswith(_INERT_PREFIXES):
            return type("Inert", (InertObject,), {"pickled_as": path})
        raise pickle.UnpicklingError(f"it references {path}, which could run code")


_PICKLE = SimpleNamespace(
    __name__=__name__,
    Unpickler=_Unpickler,
    load=lambda file, **options: _Unpickler(file, **options).load(),
)


def _validate_file_format(file: BinaryIO) -> None:
    """Refuses TorchScript archives and tar files, which torch.load reads with other loaders."""
    if torch.serialization._is_zipfile(file):
        if "constants.pkl" in torch._C.PyTorchFileReader(file).get_all_records():
            raise pickle.UnpicklingError("it is a TorchScript program, which could run code")
    elif tarfile.is_tarfile(file):
        raise pickle.UnpicklingError("it is a tar archive")
    file.seek(0)


def load_pickle(path: str | Path, map_location: Any = "cpu") -> Any:
    """Loads a `torch.save` file; classes in _INERT_PREFIXES become `InertObject`s.

    Args:
        path: The file.
        map_location: As for `torch.load`.

    Raises:
        WeightsError: If the file is corrupt, or references anything outside the allow-list.
    """
    with open(path, "rb") as file:
        try:
            _validate_file_format(file)
            return torch.load(file, map_location, pickle_module=_PICKLE, weights_only=False)
        except Exception as error:  # a damaged pickle can raise anything
            reason = str(error).split(". ")[0] or type(error).__name__
            raise WeightsError(
                f"{path} cannot be read as weights: {reason}. "
                "If it is a download, it may be truncated or be a Git LFS pointer."
            ) from None
