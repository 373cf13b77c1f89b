"""Python 3.14 removed `pkgutil.find_loader`, which mmengine and mmcv call."""

import importlib.util
import pkgutil


def _find_loader(name: str) -> object:
    spec = importlib.util.find_spec(name)
    return spec.loader if spec else None


def install() -> None:
    """Defines `pkgutil.find_loader` if it is missing."""
    vars(pkgutil).setdefault("find_loader", _find_loader)
