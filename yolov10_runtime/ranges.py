"""Checks numeric settings against the bounds that `Options` declares."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from .errors import ConfigError
from .options import OPTION_SPECS

MAX_COORDINATE = 1_000_000


def validate_ranges(settings: Mapping[str, Any], automatic: Sequence[str] = ()) -> None:
    """Checks the type and range of numeric settings.

    Args:
        settings: Values by option name. None values and names without bounds are ignored.
        automatic: The names whose value may also be "auto".

    Raises:
        ConfigError: A value has the wrong type or is out of range.
    """
    for name, value in settings.items():
        spec = OPTION_SPECS.get(name)
        if spec is None or value is None or (name in automatic and value == "auto"):
            continue
        if name == "imgsz" and isinstance(value, list | tuple):
            continue  # an export's rectangle; `validate_imgsz` checks its sides, or rejects it
        if name == "line":
            _validate_line(value)
        elif spec.bounds and not _is_in_range(value, spec.type is int, *spec.bounds):
            minimum, maximum = spec.bounds
            noun = "a whole number" if spec.type is int else "a number"
            bounds = f"from {minimum} to {maximum}"
            bounds = bounds if maximum < math.inf else f"of at least {minimum}"
            raise ConfigError(f"{name} must be {noun} {bounds}, got {value!r}.")


def _is_in_range(value: Any, is_integer: bool, minimum: float, maximum: float) -> bool:
    is_number = isinstance(value, Integral if is_integer else Real) and not isinstance(value, bool)
    return is_number and minimum <= value <= maximum  # False for NaN


def _validate_line(line: Sequence[float]) -> None:
    is_bounded = all(_is_in_range(value, False, -MAX_COORDINATE, MAX_COORDINATE) for value in line)
    if len(line) != 4 or not is_bounded or tuple(line[:2]) == tuple(line[2:]):
        raise ConfigError(
            f"line must be two different points X1,Y1,X2,Y2 with coordinates from "
            f"{-MAX_COORDINATE} to {MAX_COORDINATE} pixels, got {line}."
        )
