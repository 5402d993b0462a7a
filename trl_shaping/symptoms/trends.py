"""What a noisy curve supports: its trend, and its deepest fall."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..runs.history import Curve

# A trend must rest on at least this many logs.
FEWEST_LOGS = 6
# From this z-score on, a change is not taken for noise.
CLEAR = 2.5


class Trend(NamedTuple):
    """How a curve changed over the run.

    Attributes:
        z: How far the change stands out from the noise, as a normal z-score. It is negative for a fall.
        largest_gain: The upper end of a 95% interval for the rise of a straight line through the curve.
    """

    early: float
    late: float
    z: float
    largest_gain: float

    @property
    def change(self) -> float:
        return self.late - self.early

    @property
    def rises(self) -> bool:
        return self.z > CLEAR

    @property
    def falls(self) -> bool:
        return self.z < -CLEAR


class Fall(NamedTuple):
    """From a high stretch of a curve to a later low one.

    Attributes:
        errors: The fall's size in standard errors.
        last_good_step: A step at which the curve was still near `high`.
        step: The step at which it had fallen half of the way.
    """

    high: float
    low: float
    errors: float
    last_good_step: int
    step: int

    @property
    def size(self) -> float:
        return self.high - self.low


def early_part(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """The first twentieth, and up to three logs of a short run."""
    return values[: max(len(values) // 20, min(len(values) // 4, 3), 1)]


def late_part(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """The last fifth."""
    return values[-max(len(values) // 5, 1) :]


def noise_of(values: NDArray[np.float64]) -> float:
    """The standard deviation of one log about the curve. Second differences leave a steady trend out of it."""
    rounding = 1e-12 + 1e-6 * float(np.abs(values).max())
    return max(math.sqrt(np.mean(np.diff(values, 2) ** 2) / 6), rounding)


def trend_of(curve: Curve) -> Trend | None:
    """None if the curve is too short. A line finds a slow rise, and early against late finds a quick one."""
    values = curve.values
    count = len(values)
    if count < FEWEST_LOGS:
        return None
    noise = noise_of(values)
    early = early_part(values)
    late = late_part(values)
    change = float(late.mean() - early.mean())
    change_error = noise * math.sqrt(1 / len(early) + 1 / len(late))

    places = np.linspace(-0.5, 0.5, count)
    gain = float(places @ values / (places @ places))
    gain_error = noise / math.sqrt(places @ places)

    direction = math.copysign(1, change)
    t = max(direction * change / change_error, direction * gain / gain_error)
    # The noise of a short log is itself uncertain. This is Wallace's approximation of Student's t by a normal.
    freedom = count / 2
    z = direction * math.sqrt(freedom * math.log1p(t * t / freedom))
    t_of_interval = math.sqrt(freedom * math.expm1(1.96**2 / freedom))
    return Trend(float(early.mean()), float(late.mean()), z, gain + t_of_interval * gain_error)


def deepest_fall(curve: Curve, width: int, to_the_end: bool = False) -> Fall:
    """Between means of `width` logs. With `to_the_end`, the low stretch is the curve's last."""
    sums = np.cumsum(np.concatenate([[0], curve.values]))
    means = (sums[width:] - sums[:-width]) / width
    low = len(means) - 1 if to_the_end else int((np.maximum.accumulate(means) - means).argmax())
    high = int(means[: low + 1].argmax())
    size = means[high] - means[low]
    between = means[high : low + 1]
    halfway = int(np.argmax(between <= means[high] - size / 2))
    last_good = int(np.flatnonzero(between[: halfway + 1] >= means[high] - size / 5)[-1])
    return Fall(
        high=float(means[high]),
        low=float(means[low]),
        errors=float(size / (noise_of(curve.values) * math.sqrt(2 / width))),
        last_good_step=int(curve.steps[high + last_good + (width - 1) // 2]),
        step=int(curve.steps[high + halfway + (width - 1) // 2]),
    )


def step_of_half_the_change(curve: Curve, trend: Trend) -> int:
    """The step that best splits the curve into logs near its early level and logs near its late one."""
    beyond_halfway = (curve.values - (trend.early + trend.late) / 2) * math.copysign(1, trend.change)
    before = np.cumsum(beyond_halfway) - beyond_halfway
    return int(curve.steps[before.argmin()])
