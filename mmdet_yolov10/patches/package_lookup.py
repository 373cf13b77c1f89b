"""`_base_ = 'mmdet::...'` needs pkg_resources, which setuptools 82 dropped."""

import importlib.util


def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _get_installed_path(package: str) -> str:
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError(f"The config needs the package {package}.", name=package)
    return spec.submodule_search_locations[0]


def install() -> None:
    """Replaces MMEngine's package lookup with importlib's, if pkg_resources is missing."""
    if not _is_installed("pkg_resources"):
        from mmengine.config import config

        vars(config).update(is_installed=_is_installed, get_installed_path=_get_installed_path)
