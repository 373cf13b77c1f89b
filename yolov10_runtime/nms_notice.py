"""The message for weights that were validated with NMS and now run without it."""

from .backends import is_exported
from .media.urls import redact_urls


def format_nms_notice(weights: str) -> str:
    """Returns the warning for the path or name `weights`, with the option that enables NMS."""
    option = "--nms (in Python, nms=True)"
    remedy = "export the weights again with --nms" if is_exported(weights) else f"pass {option}"
    return (
        f"{redact_urls(weights)} was validated and selected with NMS, on the one-to-many branch. "
        "This is its NMS-free branch, whose AP can be far lower. For the AP that training "
        f"reported, {remedy}."
    )
