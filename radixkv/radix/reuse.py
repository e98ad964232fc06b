"""Learns how likely each class of block is to be reused at each age.

Ages are counted in ticks, one for each load or save, so nothing here depends on a clock.
"""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

CLASSES = (3, 6, 12)
"""A class is a combination of three signals. `uses.py` says what they are."""
CLASS_COUNT = math.prod(CLASSES)

AGE_EDGES = np.array([0, *(2 ** (step / 2) for step in range(2, 42))])
AGE_COUNT = len(AGE_EDGES) - 1
HALF_LIFE_TICKS = 4096
PRIOR_REUSES = 64
"""A signal moves its class away from the average once it has about this many reuses to show."""


def age_bucket(age: int) -> int:
    """Each eviction calls this for every class, and `min` and `max` would double its time."""
    bucket = (age * age).bit_length() - 2
    return 0 if bucket < 0 else bucket if bucket < AGE_COUNT else AGE_COUNT - 1


class ReuseModel:
    """The rate of reuse is a curve by age, times one multiplier for each signal."""

    def __init__(self) -> None:
        self.now = 0
        self.worth: list[list[float]] = [[0.0] * AGE_COUNT] * CLASS_COUNT
        """By class and age: expected hits for each tick held, if held for as long as is best."""
        self.chance = np.zeros(CLASS_COUNT)
        """By class: that a block is ever reused."""
        self._reused = np.zeros((CLASS_COUNT, AGE_COUNT))
        self._waited = np.zeros((CLASS_COUNT, AGE_COUNT))
        self._reuses = 0.0

    def count_reuse(self, kind: int, age: int, size_bytes: int) -> None:
        self._reused[kind, age_bucket(age)] += size_bytes
        self._reuses += 1

    def fit(self, waiting_bytes: Floats, ticks: int) -> None:
        """`waiting_bytes`, by class and age, stand for all that waited in the last `ticks`."""
        self._waited += waiting_bytes * ticks
        if self._reuses:
            self._rank(self._rates())
        kept = 0.5 ** (ticks / HALF_LIFE_TICKS)
        self._reused *= kept
        self._waited *= kept
        self._reuses *= kept

    def _rates(self) -> Floats:
        """Fit each factor in turn, so that it predicts as many reuses as there were."""
        shape = (*CLASSES, AGE_COUNT)
        reused, waited = self._reused.reshape(shape), self._waited.reshape(shape)
        prior = PRIOR_REUSES * reused.sum() / self._reuses
        factors: list[Floats] = [np.ones(1) for _ in shape]
        for axis in (3, 0, 1, 2) * 3 + (3,):
            factors[axis] = np.ones(1)
            others = tuple(each for each in range(len(shape)) if each != axis)
            seen = reused.sum(others, keepdims=True)
            expected = (waited * math.prod(factors)).sum(others, keepdims=True)
            if axis == 3:
                factors[axis] = seen / np.maximum(expected, np.maximum(seen, 1))
            else:
                factors[axis] = (seen + prior) / (expected + prior)
        rates: Floats = np.ones(shape) * math.prod(factors)
        return rates.reshape(CLASS_COUNT, AGE_COUNT)

    def _rank(self, rates: Floats) -> None:
        widths = np.diff(AGE_EDGES)
        risk = np.clip(rates * widths, 1e-9, 1e9)
        reuse = -np.expm1(-risk)
        ticks_held = widths * reuse / risk
        # From the oldest age down: hold on into the next bucket only if that raises the average.
        worth, hits, held = np.zeros_like(rates), np.zeros(CLASS_COUNT), np.zeros(CLASS_COUNT)
        for at in reversed(range(AGE_COUNT)):
            onward = (1 - reuse[:, at]) * (hits * ticks_held[:, at] > reuse[:, at] * held)
            hits, held = reuse[:, at] + onward * hits, ticks_held[:, at] + onward * held
            worth[:, at] = hits / held
        self.worth = worth.tolist()
        self.chance = -np.expm1(-risk.sum(axis=1))
