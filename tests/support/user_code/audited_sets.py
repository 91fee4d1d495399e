"""An environment whose items spell who they are, and algorithms that write down what they see."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from qtroupe.agents import PPO, R2D2, Acted, ApeX
from qtroupe.core.seeds import training_seed

MOST, UNIT = 12, 1 / 16  # items at a step, and the size of a spelled 1
WAIT, NOTHING = MOST, MOST + 1  # what an action can name beside an item's number
NAMES = MOST + 2
WHEN, SPELL, KIND = (
    "observation['when']",
    "observation['items']['spell']",
    "observation['items']['kind']",
)
PRESENT, MASK = "present['items']", "action_mask"
TAKEN = np.dtype([("when", "f4", 3), ("named", "f4")])
SEEN = np.dtype([("when", "f4", 3), ("items", "f4", (MOST, 5)), ("legal", "f4", NAMES)])
USED = np.dtype([*TAKEN.descr, ("acted", "f4", NAMES), ("learned", "f4", NAMES)])
_MARK, _MOST_COPIES = 2, 1000  # the trial's made-up observations lack the mark


def episode_steps(copy, episode):
    return 3 + (copy + 5 * episode) % 9


def shown_at(copy, episode, t):
    """The step's plain field, its items as (copy, episode, t, number + 1, kind), and legal names.

    Only the last step leaves a choice between items and waiting, so memory depends on no choice.
    """
    count = (3 * copy + 7 * episode + 5 * t) % (MOST + 1 if episode % 3 else 3)
    items = [[copy, episode, t, number + 1, number % 3] for number in range(count)]
    legal = [number for number in range(count) if (number + t) % 4]
    if t == episode_steps(copy, episode) - 1 or not (legal or t % 2):
        legal.append(WAIT)
    scale = np.float32([UNIT] * 4 + [1])
    when = np.float32([copy * UNIT, episode * UNIT, t * UNIT, _MARK])
    return when, np.float32(items).reshape(-1, 5) * scale, legal or [NOTHING]


def reward_at(t):
    return t % 3 - 1.0 if t else 0.0


def _append(path, *columns):
    rows = np.concatenate([np.reshape(one, (len(one), -1)) for one in columns], 1)
    with path.open("ab", buffering=0) as file:
        file.write(rows.astype(np.float32).tobytes())


class Stall(gym.Env):
    """Shows `shown_at` in random rows of a table with this `room`, or as a shuffled `sequence`."""

    def __init__(self, folder, room=MOST + 1, sequence=False):
        self.folder, self.room, self.sequence = Path(folder), room, sequence
        spell, kind = spaces.Box(-1, np.inf, (room, 4)), spaces.MultiDiscrete([3] * room)
        item = spaces.Dict(spell=spaces.Box(-1, np.inf, (4,)), kind=spaces.Discrete(3))
        items = spaces.Sequence(item) if sequence else spaces.Dict(spell=spell, kind=kind)
        self.observation_space = spaces.Dict(when=spaces.Box(-1, np.inf, (4,)), items=items)
        self.action_space = spaces.Discrete(room + 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            copy = seed - training_seed(0, 0, 0)
            self.copy, self.episode = copy if 0 <= copy < _MOST_COPIES else -1, -1
        self.episode, self.t = self.episode + 1, 0
        return self.show()

    def step(self, action):
        named = self.names[int(action)]
        _append(self.folder / "taken", [[self.copy, self.episode, self.t, named]])
        self.t += 1
        over, terminates = self.t == episode_steps(self.copy, self.episode), self.episode % 2 == 0
        observation, info = self.show()
        return observation, reward_at(self.t), over and terminates, over and not terminates, info

    def show(self):
        when, items, legal = shown_at(self.copy, self.episode, self.t)
        rows = self.np_random.permutation(len(items) if self.sequence else self.room)[: len(items)]
        table, self.names = np.zeros((self.room, 5), "f"), np.full(self.room + 1, NOTHING)
        table[rows], self.names[rows], self.names[-1] = items, range(len(items)), WAIT
        shown = {"spell": table[:, :4], "kind": table[:, 4].astype(int)}
        if self.sequence:
            shown = tuple({"spell": one[:4], "kind": int(one[4])} for one in table[: len(items)])
        # The mask allows the rows without an item, which must be illegal all the same.
        return {"when": when, "items": shown}, {MASK: np.isin(self.names, [*legal, NOTHING])}


def _names(rows):
    """What each of the agent's `[..., action]` actions names. Those of padding name `NAMES`."""
    numbers = (np.asarray(rows[SPELL])[..., 3] / UNIT - 1).astype(int).clip(0, MOST - 1)
    numbers = np.where(np.asarray(rows[PRESENT]), numbers, NAMES)
    return np.concatenate([np.broadcast_to([WAIT, NOTHING], (*numbers.shape[:-1], 2)), numbers], -1)


def by_name(rows, values):
    """`[..., action]` values as `[..., name]`, with 0 for all that is not legal."""
    named = np.zeros((*values.shape[:-1], NAMES + 1), np.float32)
    np.put_along_axis(named, _names(rows), np.where(np.asarray(rows[MASK]), values, 0), -1)
    return named[..., :NAMES]


class _Auditing:
    output = "q"

    def make_network(self):
        network, generator = super().make_network(), torch.Generator().manual_seed(0)
        with torch.no_grad():  # since a last layer may start at 0
            for weights in network.head.parameters():
                weights += 0.3 * torch.randn(weights.shape, generator=generator)
        return network

    def explore(self, outputs, context):
        acted = super().explore(outputs, context)
        own = {"acted": by_name(context.rows, outputs[self.output])}
        return Acted(acted.action, (acted.extras or {}) | own)

    def loss(self, batch):
        folder, rows = Path(self.config.env.kwargs["folder"]), batch.rows
        real = (batch.valid & (rows[WHEN][..., 3] == _MARK)).numpy()
        if real.any():
            with torch.no_grad():
                learned = by_name(rows, batch.current(self.network)[self.output].numpy())
            named = np.take_along_axis(_names(rows), batch.action.numpy()[..., None].clip(0), -1)
            columns = rows[WHEN].numpy()[..., :3] / UNIT, named, batch.extras["acted"].numpy()
            _append(folder / "used", *(one[real] for one in (*columns, learned)))
            for seen in [rows] if self.items == "rollouts" else [rows, batch.next_rows]:
                self._note(folder, {name: one.numpy()[real] for name, one in seen.items()})
        return super().loss(batch)

    def _note(self, folder, rows):
        """Adds up the items by their numbers, so that one which is there twice would show."""
        items = np.zeros((len(rows[WHEN]), NAMES + 1, 5), np.float32)
        places = np.arange(len(items))[:, None], _names(rows)[:, 2:]
        np.add.at(items, places, np.concatenate([rows[SPELL], rows[KIND][..., None]], -1))
        legal = by_name(rows, np.ones(rows[MASK].shape))
        assert legal.sum() == rows[MASK].sum(), "padding is legal"
        _append(folder / "seen", rows[WHEN][:, :3] / UNIT, items[:, :MOST], legal)


class AuditedApeX(_Auditing, ApeX):
    pass


class AuditedR2D2(_Auditing, R2D2):
    pass


class AuditedPPO(_Auditing, PPO):
    output = "logits"
