"""Finds and reads config files."""

import os
import sys
from pathlib import Path

from mmengine.config import Config
from mmengine.utils import import_modules_from_strings

from yolov10_runtime.errors import ConfigError

from .migrate import migrate_config

_SUFFIXES = (".py", ".json", ".yaml", ".yml")
type ConfigSource = str | os.PathLike[str] | Config | dict


def list_shipped_configs() -> dict[str, Path]:
    """Returns the path of each shipped config by its name, such as "yolov10_n_coco"."""
    package = Path(__file__).resolve().parent.parent
    # A wheel carries them inside the package; a checkout has them beside it.
    root = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(root.glob("[!_]*/*.py"))}


def is_config(name: str) -> bool:
    """Returns whether `name` has a config file's suffix or is a shipped config's name."""
    return name.endswith(_SUFFIXES) or name in list_shipped_configs()


def config_path(name: str | os.PathLike[str]) -> str:
    """Locates a config, for use as `_base_` or with MMDetection's API.

    Args:
        name: A file, or the name of a shipped config such as "yolov10_n_coco".

    Returns:
        The absolute path of the config file.

    Raises:
        ConfigError: `name` is neither.
    """
    path = Path(name)
    if path.is_file():
        return str(path.resolve())
    configs = list_shipped_configs()
    shipped = configs.get(path.name.removesuffix(".py"))
    if shipped and shipped.parent.as_posix().endswith(path.parent.as_posix().removesuffix(".")):
        return str(shipped)
    raise ConfigError(f"No config '{name}'. Pass a file, or one of: {', '.join(configs)}.")


def load_config(source: ConfigSource) -> Config:
    """Reads or copies a config, upgrades a dump of version 0.1, and imports `custom_imports`.

    Args:
        source: A file, the name of a shipped config, a `Config` or a dict.

    Returns:
        A new, unresolved config in which no two keys share a dict.

    Raises:
        ConfigError: The file is missing or invalid, or the config has no model.
    """
    if isinstance(source, str | os.PathLike):
        path = config_path(source)
        if Path(path).suffix not in _SUFFIXES:
            raise ConfigError(f"{source} is not a config. The config comes first, then weights.")
        try:
            source = Config.fromfile(path, import_custom_modules=False)
        except (SyntaxError, UnicodeDecodeError) as error:
            raise ConfigError(
                f"{path} or a file in its _base_ is not valid Python in UTF-8 without a byte order "
                f"mark: {error}."
            ) from None
    original = source if isinstance(source, Config) else Config(source)
    cfg = Config(original.to_dict(), original.text, original.filename)
    if "model" not in cfg:
        raise ConfigError(f"{cfg.filename or 'The config'} has no model. Pass a dataset as --data.")
    migrate_config(cfg)
    import_custom_modules(cfg)
    return cfg


def import_custom_modules(cfg: Config) -> None:
    """Imports `custom_imports`, searching the config's directory and the current one too."""
    custom_imports = cfg.get("custom_imports") or dict(imports=[])
    if custom_imports.get("imports") and custom_imports["imports"] != ["mmdet_yolov10"]:
        directories = (os.path.dirname(os.path.abspath(cfg.filename or "config")), os.getcwd())
        sys.path += [directory for directory in directories if directory not in sys.path]
    try:
        import_modules_from_strings(**custom_imports)
    except ImportError as error:
        raise ConfigError(f"custom_imports failed: {error.__context__ or error}.") from error
