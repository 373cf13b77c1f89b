"""The input normalisation that weights were trained with, stored in state dict metadata."""

from typing import Any

from yolov10_runtime.errors import WeightsError

KEY = "normalisation"
RGB_UNIT: dict[str, Any] = dict(mean=[0.0, 0.0, 0.0], std=[255.0, 255.0, 255.0], bgr_to_rgb=True)


def get_normalization(preprocessor: Any) -> dict[str, Any]:
    """Returns a data preprocessor's per-channel `mean` and `std` (0-255 scale) and `bgr_to_rgb`."""

    def get_channel_values(name: str, default: float) -> list[float]:
        values = getattr(preprocessor, name, None)
        if values is None:
            return [default] * 3
        return [round(value, 3) for value in values.flatten().expand(3).tolist()]

    bgr_to_rgb = bool(getattr(preprocessor, "_channel_conversion", False))
    return dict(
        mean=get_channel_values("mean", 0.0),
        std=get_channel_values("std", 1.0),
        bgr_to_rgb=bgr_to_rgb,
    )


def validate_normalization(expected: dict | None, actual: dict | None) -> None:
    """Raises WeightsError if the weights' normalisation and the model's are known and differ.

    Args:
        expected: The weights' normalisation, as `get_normalization` returns it, or None.
        actual: That of the model's preprocessor, or None.
    """
    if expected and actual and expected != actual:
        summary = " (RGB/255)" if expected == RGB_UNIT else ""
        raise WeightsError(
            f"These weights were trained on input with {expected}{summary}, but the model's "
            f"data_preprocessor has {actual}. Give the preprocessor the weights' normalisation."
        )
