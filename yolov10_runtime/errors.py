"""Errors that the user can fix. Commands print these as one message, without a traceback."""

from collections.abc import Iterable


class UserError(ValueError):
    """The base class of errors that are caused by a user's input, not by a defect."""


class ConfigError(UserError):
    """An option or config value is invalid, or an optional dependency is missing."""


class DataError(UserError):
    """A dataset is missing, malformed or unusable."""


class ImageError(DataError):
    """An image, video or stream cannot be read."""


class OutputError(UserError):
    """A result cannot be written, or would overwrite another file."""


class WeightsError(UserError):
    """A checkpoint or exported model cannot be loaded, or fails a check."""


class TrainingError(UserError):
    """A training run cannot continue."""


def format_truncated_list(items: Iterable[object], limit: int = 5) -> str:
    """Joins the first `limit` items for a message, as in 'a, b and 3 more'."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest
