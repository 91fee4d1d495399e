"""Scaling a web service every five minutes, for a week. A new server takes ten minutes to boot.

Traffic follows the day and the week, drifts, and has bursts. Servers and dropped requests cost
money, and so does the traffic itself, which the agent cannot control.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

STEPS_A_DAY, STEPS = 288, 7 * 288
MAX_SERVERS, SERVER_RPS = 40, 100.0  # the requests a second that one server answers
CHANGES = (-2, -1, 0, 1, 2, 4)
SERVER_COST = 0.04  # USD a step
DROP_COST, TRAFFIC_COST = 0.004, 0.0005  # USD a step, for each request a second

Observation = dict[str, Any]


class Autoscaling(gym.Env):
    """The action picks one of `CHANGES` to the number of servers. The reward is minus the cost."""

    def __init__(self) -> None:
        self.action_space = gym.spaces.Discrete(len(CHANGES))
        self.observation_space = gym.spaces.Dict(
            requests_per_second=Box(0, np.inf, (4,)),  # of the last four steps, the newest last
            servers=Box(0, MAX_SERVERS, (1,)),
            booting=Box(0, max(CHANGES), (1,)),
            minute_of_day=Box(0, 1440, (1,)),
            weekday=gym.spaces.Discrete(7),
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        rng, t = self.np_random, np.arange(-4, STEPS)
        hour, weekend = 24 * (t % STEPS_A_DAY) / STEPS_A_DAY, t // STEPS_A_DAY >= 5
        office, evening = np.exp(-(((hour - 12.5) / 4) ** 4)), np.exp(-(((hour - 20) / 2) ** 2))
        usual = 400 + np.where(weekend, 600, 1700) * office + 1100 * evening
        drift = np.interp(t, t[::24], rng.normal(0, 0.15, len(t[::24])))
        onsets = (rng.random(len(t)) < 0.005) * rng.uniform(200, 900, len(t))
        bursts = np.convolve(onsets, 0.9 ** np.arange(40))[: len(t)]
        self.traffic = np.float32(usual * np.exp(drift + rng.normal(0, 0.03, len(t))) + bursts)
        self.t, self.servers, self.booting, self.dropped, self.asked = 0, 8, 0, 0.0, 0.0
        return self.observe(), {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        change, traffic = CHANGES[action], float(self.traffic[self.t + 4])
        serving = max(self.servers + min(change, 0), 1)
        self.servers = serving + self.booting
        self.booting = min(max(change, 0), MAX_SERVERS - self.servers)
        dropped = max(traffic - SERVER_RPS * serving, 0)
        cost = SERVER_COST * (self.servers + self.booting) + DROP_COST * dropped
        cost += TRAFFIC_COST * traffic
        self.t, self.dropped, self.asked = self.t + 1, self.dropped + dropped, self.asked + traffic
        info = {"dropped_share": self.dropped / self.asked}
        return self.observe(), -cost, False, self.t >= STEPS, info

    def observe(self) -> Observation:
        day, step = divmod(self.t, STEPS_A_DAY)
        return {
            "requests_per_second": self.traffic[self.t : self.t + 4].copy(),
            "servers": np.float32([self.servers]),
            "booting": np.float32([self.booting]),
            "minute_of_day": np.float32([5 * step]),
            "weekday": day % 7,
        }


def target_tracking(
    observation: Observation, headroom: float = 1.02, trend: float = 0.5, slack: float = 1.0
) -> int:
    """Keeps some headroom over the traffic and its trend, and is slower to scale in than out."""
    traffic = observation["requests_per_second"].tolist()
    expected = max(traffic[-1], sum(traffic[-2:]) / 2) + trend * max(traffic[-1] - traffic[0], 0)
    missing = headroom * expected / SERVER_RPS - observation["servers"][0]
    missing -= observation["booting"][0]
    missing = missing + 0.5 if missing > 0 else min(missing + slack, 0)
    return min(range(len(CHANGES)), key=lambda action: abs(CHANGES[action] - missing))
