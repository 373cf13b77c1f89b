"""Reports a missing or broken MMDetection installation, with the command that repairs it."""

import importlib
import sys
from typing import Any, NoReturn

from yolov10_runtime.extras import describe_opencv_error

INSTALL_COMMAND = (
    'run `pip install ".[standalone]"` in the mmdet_yolov10 checkout, or '
    "`pip install torch torchvision mmdet==3.3.0 mmengine==0.10.7 mmcv-lite==2.1.0`"
)


def require_mmdetection() -> None:
    """Imports the MMDetection stack. Raises an ImportError that prints without a traceback."""
    for name in ("torch", "torchvision", "mmengine", "mmcv", "mmdet"):
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            _raise_import_error(
                f"mmdet_yolov10 needs MMDetection, and {error.name} is missing: {INSTALL_COMMAND}."
            )
        except ImportError as error:
            if error.name != "cv2":
                raise
            _raise_import_error(describe_opencv_error(error))
        except AssertionError as error:  # mmdet's own check of mmcv's and mmengine's versions
            _raise_import_error(f"{error} For compatible versions, {INSTALL_COMMAND}.")


def _raise_import_error(message: str) -> NoReturn:
    import_error = ImportError(message)
    previous_hook = sys.excepthook

    # The error is raised during import, before a command can catch it.
    def print_without_traceback(error_type: Any, error: BaseException, traceback: Any) -> None:
        if error is import_error:
            print(f"error: {message}", file=sys.stderr)
        else:
            previous_hook(error_type, error, traceback)

    sys.excepthook = print_without_traceback
    raise import_error from None
