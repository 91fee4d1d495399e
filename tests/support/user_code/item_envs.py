"""Environments that show items in many forms. A pick pays its item's first number."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

STEPS, WAIT = 6, 0.25


class Shelf(gym.Env):
    """From 1 to `most` items, on scattered rows of a table or in a Sequence.

    `wait` adds a last action that is no item. With `zeros`, each episode's third step has an item
    of all zeros. The first `lenient` steps take any action. A `random` mask ignores most items.
    """

    def __init__(
        self,
        form="table",
        room=8,
        most=4,
        wait=False,
        mask=False,
        filler=0,
        zeros=False,
        more=(),
        lenient=0,
    ):
        self.form, self.room, self.most, self.wait = form, room, most, wait
        self.mask, self.filler, self.zeros, self.more = mask, filler, zeros, more
        self.lenient = lenient
        item = spaces.Box(-9, 9, (5,))
        forms = {
            "table": spaces.Box(-9, 9, (room, 5)),
            "stacked": spaces.Sequence(item, stack=True),
            "dicts": spaces.Sequence(spaces.Dict(x=item, kind=spaces.Discrete(3, start=1))),
        }
        others = {"sizes": spaces.Box(-9, 9, (room,)), "valid": spaces.MultiBinary(room)}
        self.observation_space = spaces.Dict(
            {"items": forms[form], "time": spaces.Box(0, 9, (1,))} | {k: others[k] for k in more}
        )
        self.action_space = spaces.Discrete(room + wait, start=2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe()

    def step(self, action):
        row = action - 2
        assert row in self.rows or (self.wait and row == self.room) or self.time < self.lenient
        reward = WAIT if row == self.room else float(self.table[row, 0])
        self.time += 1
        observation, info = self.observe()
        return observation, reward, self.time == STEPS, False, info

    def observe(self):
        rng = self.np_random
        count = rng.integers(1, self.most + 1)
        scattered = rng.choice(self.room, count, replace=False)
        self.rows = scattered if self.form == "table" else np.arange(count)
        items = rng.uniform(1, 2, (count, 5)).astype(np.float32)
        items[0] *= not (self.zeros and self.time == 2)
        self.table = np.full((max(self.room, count), 5), self.filler, np.float32)
        self.table[self.rows] = items
        there = np.isin(np.arange(self.room), self.rows)
        dicts = tuple({"x": one, "kind": 1 + int(one[1] > 1.5)} for one in items)
        shown = {"table": self.table, "stacked": items, "dicts": dicts}[self.form]
        others = {"sizes": self.table[:, 1], "valid": there.astype(np.int8)}
        observation = {"items": shown, "time": np.float32([self.time])}
        if self.mask == "random":
            there = (rng.random(self.room) < 0.7) | (np.arange(self.room) == self.rows[0])
        info = {"action_mask": np.append(there, np.ones(int(self.wait), bool))} if self.mask else {}
        return observation | {name: others[name] for name in self.more}, info


def largest(observation):
    """Picks the item that pays most, but waits at the second step of a shelf with room for 8."""
    items = observation["items"]
    pays = [one["x"][0] for one in items] if isinstance(items, tuple) else items[:, 0]
    return 2 + (8 if observation["time"][0] == 1 else int(np.argmax(pays)))
