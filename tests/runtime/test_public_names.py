"""The names that `yolov10_runtime` exports."""

import yolov10_runtime
from tests.support.common import run_python
from yolov10_runtime import errors


def test_every_error_class_is_exported():
    classes = [value for value in vars(errors).values() if isinstance(value, type)]
    expected = {cls.__name__: cls for cls in classes if issubclass(cls, errors.UserError)}
    assert "ImageError" in expected and set(expected) < set(yolov10_runtime.__all__)
    assert {name: getattr(yolov10_runtime, name) for name in expected} == expected


def test_importing_an_error_class_does_not_load_numpy():
    code = "import sys; from yolov10_runtime import ImageError; assert 'numpy' not in sys.modules"
    assert (process := run_python(code)).returncode == 0, process.stderr
