"""Detects undertraining and overfitting in a run's validation history."""

from collections.abc import Mapping

import numpy as np

_MIN_AP_RISE, _MIN_AP_FALL = 0.01, 0.02


def describe_trend(history: Mapping[int, Mapping[str, float]], unit: str) -> str | None:
    """Tests whether validation AP was still rising at the end, or fell while the loss fell.

    AP is averaged over a fifth of the run, and a change must exceed the noise of that average.

    Args:
        history: The losses and metrics at each epoch or iteration, with AP in [0, 1].
        unit: 'epoch' or 'iteration'.

    Returns:
        One line of advice for the console, or None if neither holds.
    """
    key = next((name for row in history.values() for name in row if name.endswith("mAP")), "")
    rows = {step: row for step, row in history.items() if key in row}
    if len(rows) < 3:
        return None
    steps, aps = list(rows), np.array([row[key] for row in rows.values()])
    window = max(len(aps) // 5, 1)
    means = np.convolve(aps, np.ones(window) / window, "valid")
    # Second differences cancel a linear trend. Their median magnitude is 1.65 standard deviations.
    deviation = np.median(np.abs(np.diff(aps, 2)[len(aps) // 3 - 1 :])) / 1.65
    noise = deviation * (2 / window) ** 0.5  # of the difference of two means
    previous, last, peak = means[-1 - window], means[-1], int(means.argmax())
    if last - previous > max(_MIN_AP_RISE, noise) and last > means[peak] - noise:
        return (
            f"Validation AP was still improving: from {100 * previous:.1f} to {100 * last:.1f} in "
            "the last fifth of the run. Train for longer."
        )
    peak_step = steps[peak + int(aps[peak : peak + window].argmax())]
    has_loss_fallen = rows[steps[-1]].get("loss", np.inf) < rows[peak_step].get("loss", 0)
    if means[peak] - last > max(_MIN_AP_FALL, 3 * noise) and has_loss_fallen:
        return (
            f"The model overfitted: AP fell from {100 * means[peak]:.1f} near {unit} {peak_step} "
            f"to {100 * last:.1f} while the loss fell. Add images, not {unit}s."
        )
    return None
