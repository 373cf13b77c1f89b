"""Checks that consecutive components agree on channels and strides."""

from collections.abc import Sequence

from torch import Tensor

from yolov10_runtime.errors import ConfigError


def validate_channels(
    features: Sequence[Tensor], expected: Sequence[int], consumer: str, producer: str
) -> None:
    """Raises ConfigError unless the feature maps have the expected channel counts.

    Args:
        features: One (batch, channels, height, width) map per level.
        expected: The consumer's `in_channels`.
        consumer: Name of the component that takes `features`, for the message.
        producer: Name of the component that outputs them, for the message.
    """
    actual = [int(feature.shape[1]) for feature in features]
    if len(actual) != len(expected):
        raise ConfigError(
            f"{consumer} expects {len(expected)} levels (in_channels={list(expected)}), "
            f"but {producer} outputs {len(actual)} (channels {actual})."
        )
    if actual != list(expected):
        raise ConfigError(
            f"{consumer} has in_channels={list(expected)}, but {producer} outputs "
            f"{actual} channels."
        )


def validate_strides(
    features: Sequence[Tensor],
    input_shape: Sequence[int],
    expected: Sequence[int],
    consumer: str,
    producer: str,
) -> None:
    """Raises ConfigError unless the feature maps have the expected strides.

    Args:
        features: One (batch, channels, height, width) map per level.
        input_shape: The network input's (height, width) in pixels.
        expected: The consumer's strides in pixels.
        consumer: Name of the component that takes `features`, for the message.
        producer: Name of the component that outputs them, for the message.
    """
    sizes = [feature.shape[2:] for feature in features]
    is_match = len(sizes) == len(expected) and all(
        abs(feature_size - input_size / stride) < 1
        for size, stride in zip(sizes, expected)
        for feature_size, input_size in zip(size, input_shape)
    )
    if not is_match:
        actual = [round(max(input_shape) / max(size)) for size in sizes]
        raise ConfigError(
            f"{consumer} has {len(expected)} levels with strides={list(expected)}, "
            f"but {producer} outputs {len(actual)} levels with strides {actual}."
        )
