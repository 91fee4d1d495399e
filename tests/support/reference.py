"""Slow and obvious twins of the builders, for the Spell environment."""

import math

from known_envs import PLAYED, spell_mask, spell_reward

from support.rig import scripted_q


def h(x):
    return math.copysign(math.sqrt(abs(x) + 1) - 1, x) + 0.001 * x


def h_inverse(y):
    root = (math.sqrt(1 + 0.004 * (abs(y) + 1.001)) - 1) / 0.002
    return math.copysign(root**2 - 1, y)


class Episode:
    def __init__(self, config, name, number):
        cycle = config.env.kwargs["episodes"]
        self.agent, self.masked = config.agent, config.env.kwargs.get("masked")
        self.name, self.number = name, number
        self.length, self.terminates = cycle[(name + number) % len(cycle)]
        self.actions = PLAYED[name, number]

    def observation(self, t):
        return [self.name, self.number, t]

    def reward(self, t):
        return spell_reward(self.number, t, self.actions[t])

    def n_step(self, t):
        """The discounted reward, the step to bootstrap from, and its discount."""
        total, discount, end = 0.0, 1.0, t
        while end < t + self.agent.n_step and end < self.length:
            total += discount * self.reward(end)
            discount *= self.agent.gamma
            end += 1
        return total, end, 0.0 if end == self.length and self.terminates else discount

    def error(self, t, q=scripted_q):
        """`q` gives the Q-values that the actor had for an observation."""
        total, end, discount = self.n_step(t)
        legal = spell_mask(self.number, end) if self.masked else [True] * 3
        value = float(max(q(self.observation(end))[legal]))
        if self.agent.value_rescaling:
            target = h(total + discount * h_inverse(value))
        else:
            target = total + discount * value
        now = q(self.observation(t))
        best, taken = (
            max(now[spell_mask(self.number, t)] if self.masked else now),
            now[self.actions[t]],
        )
        return abs(target + self.agent.action_gap * (taken - best) - taken)


def shipped_anchors(config, chunks, stride, reach):
    """Every (name, episode, step) whose whole window is among the rows that were shipped."""
    rows = {
        tuple(map(int, row))
        for chunk in chunks
        for row in chunk.rows["observation"].reshape(-1, 3).tolist()
    }
    anchors = []
    for name, number, t in rows:
        length = Episode(config, name, number).length
        if t < length and t % stride == 0 and (name, number, min(t + reach, length)) in rows:
            anchors.append((name, number, t))
    return sorted(anchors)
