"""The learning rate, and when to stop."""

from msgspec import Struct

_CHECKS = 12
_PATIENCE = 4
_LEAST_INTERVAL = 25


class Schedule(Struct):
    """Warm up, hold, and cool to zero: at the last step, or soon after validation stalls."""

    planned: int
    last: int
    cooling: float
    step: int = 0
    best: float | None = None
    stalled: int = 0

    @classmethod
    def of(cls, steps: int) -> Schedule:
        return cls(steps, steps, 0.7 * steps)

    @property
    def interval(self) -> int:
        return max(self.planned // _CHECKS, _LEAST_INTERVAL)

    @property
    def is_due(self) -> bool:
        """For a check on the validation blocks."""
        return self.step % self.interval == 0 or self.is_over

    @property
    def is_over(self) -> bool:
        return self.step >= self.last

    @property
    def rate(self) -> float:
        warming, cooling = (
            (self.step + 1) / (0.05 * self.planned),
            (self.last - self.step) / self.cooling,
        )
        return min(warming, 1, cooling)

    def report(self, error: float, noise: float) -> bool:
        """Take a validation error, and say whether these weights are the ones to keep.

        A later network is kept unless it is worse than the best by more than the share ``noise``:
        among near ties, a few blocks would only pick the luckiest.
        """
        good = error <= (error if self.best is None else self.best * (1 + noise)) < float("inf")
        if good:
            self.best = error if self.best is None else min(self.best, error)
        self.stalled = 0 if good else self.stalled + 1
        if self.stalled == _PATIENCE and self.step + self.interval < self.last:
            self.cooling = self.interval / self.rate
            self.last = self.step + self.interval
        return good
