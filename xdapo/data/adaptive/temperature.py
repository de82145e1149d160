"""Lowers the sampling temperature while rewards are high, and raises it while they are low."""

from statistics import fmean

from xdapo.config import TemperatureControl

_MIN_REWARDS = 11


class TemperatureController:
    """Holds the current temperature in `value`, and the window of rewards that moves it."""

    def __init__(self, config: TemperatureControl, start: float) -> None:
        self.value = start
        self.rewards: list[float] = []
        self.weights: list[float] = []  # of each reward in the mean
        self._config = config

    def observe(self, rewards: list[float], weights: list[float]) -> None:
        """Adds a step's rewards to the window, and then moves the temperature at most once."""
        config = self._config
        self.rewards = [*self.rewards, *rewards][-config.window :]
        self.weights = [*self.weights, *weights][-config.window :]
        if len(self.rewards) < _MIN_REWARDS:
            return
        if (mean := fmean(self.rewards, self.weights)) > config.high:
            self.set(self.value * config.factor)
        elif mean < config.low:
            self.set(self.value / config.factor)

    def set(self, value: float) -> None:
        """Sets the temperature, clamped to its bounds."""
        self.value = min(max(value, self._config.bounds[0]), self._config.bounds[1])
