"""A market of any size and in every form of a set. The best action takes the dearest offer."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

PRICES = spaces.Box(0, 9, (2,), np.float32)
KINDS = spaces.Discrete(3, start=1)
STEPS = 6


class Market(gym.Env):
    """Up to `room` offers, with `further` actions that earn 1. The steps of a seed show the same
    offers in every form, and include a full and an empty market.

    form: `table`, `flagged` (garbage where `there` is false), `stacked`, `tuple` or `dicts`.
    mask: `None`, `info` or `observation`. It forbids offers whose second number is over 7.
    rivals: the most items of a second set, which is never picked from.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}

    def __init__(self, room=5, form="table", further=0, mask=None, rivals=0, render_mode=None):
        self.room, self.form, self.further, self.mask = room, form, further, mask
        self.rivals, self.render_mode = rivals, render_mode
        self.action_space = spaces.Discrete(room + further)
        table = spaces.Box(-99, 99, (room, 2), np.float32)
        fields = {"cash": spaces.Box(0, 1, (1,), np.float32)}
        fields["offers"] = {
            "stacked": spaces.Sequence(PRICES, stack=True),
            "tuple": spaces.Sequence(PRICES),
            "dicts": spaces.Sequence(spaces.Dict(price=PRICES, kind=KINDS)),
        }.get(form, table)
        fields |= {"there": spaces.MultiBinary(room)} if form == "flagged" else {}
        fields |= {"rivals": spaces.Sequence(KINDS)} if rivals else {}
        if mask == "observation":
            fields["action_mask"] = spaces.MultiBinary(room + further)
        self.observation_space = spaces.Dict(fields)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show()

    def step(self, action):
        assert self.action_space.contains(action), action
        assert self.legal[action] or not self.legal.any(), (action, self.legal)
        reward = 1.0 if action >= self.room else float(self.table[action, 0])
        self.time += 1
        observation, info = self.show()
        return observation, reward, self.time == STEPS, False, info

    def show(self):
        rng, room = self.np_random, self.room
        count = {1: room, 3: 0}.get(self.time, rng.integers(1, room + 1))
        prices = rng.uniform(1, 9, (count, 2)).astype(np.float32)
        kinds, rivals = rng.integers(1, 4, count), rng.integers(1, 4, rng.integers(self.rivals + 1))
        rows = rng.permutation(room)[:count]
        there = np.isin(range(room), rows if self.form == "flagged" else range(count))
        self.table = np.zeros((room, 2), np.float32)
        self.table[there] = prices
        allowed = np.append(self.table[:, 1] <= (7 if self.mask else 9), [True] * self.further)
        allowed = allowed.astype(bool)
        allowed[0] |= not allowed.any()
        self.legal = allowed & np.append(there, [True] * self.further).astype(bool)
        shown = {"cash": np.float32([self.time / STEPS])}
        shown["offers"] = {
            "table": self.table.copy(),
            "flagged": np.where(there[:, None], self.table, np.float32(77)),
            "stacked": prices,
            "tuple": tuple(prices),
            "dicts": tuple({"price": a, "kind": b} for a, b in zip(prices, kinds, strict=True)),
        }[self.form]
        shown |= {"there": there.astype(np.int8)} if self.form == "flagged" else {}
        shown |= {"rivals": tuple(rivals)} if self.rivals else {}
        mask = {"action_mask": allowed.astype(np.int8)}
        return shown | (
            mask if self.mask == "observation" else {}
        ), mask if self.mask == "info" else {}

    def render(self):
        return np.full((8, self.room, 3), 20 * self.time, np.uint8)


def dearest(observation):
    prices = np.reshape(observation["offers"], (-1, 2))[:, 0]
    return int(prices.argmax()) if len(prices) else 0
