"""Cools the sampling while rewards are high, and warms it while they are low."""

from collections.abc import Iterable
from statistics import fmean

from xdapo.config import TemperatureControl

_LEAST_REWARDS = 11


class TemperatureController:
    def __init__(self, config: TemperatureControl, start: float) -> None:
        self.value = start
        self.rewards: list[float] = []
        self._config = config

    def observe(self, rewards: Iterable[float]) -> None:
        config = self._config
        self.rewards = [*self.rewards, *rewards][-config.window :]
        if len(self.rewards) < _LEAST_REWARDS:
            return
        if (mean := fmean(self.rewards)) > config.high:
            self.set(self.value * config.factor)
        elif mean < config.low:
            self.set(self.value / config.factor)

    def set(self, value: float) -> None:
        self.value = min(max(value, self._config.bounds[0]), self._config.bounds[1])
