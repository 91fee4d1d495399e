"""Optimal play of two grids. A planner reads the hidden state, and gives an episode's actions."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

_LEFT, _RIGHT, _FORWARD, _PICK_UP, _TOGGLE = 0, 1, 2, 3, 5
_HEADINGS = ((1, 0), (0, 1), (-1, 0), (0, -1))


def door_key(env: Any) -> Iterator[int]:
    """A shortest way through MiniGrid's DoorKey, by breadth-first search."""
    world = env.unwrapped
    start = (*world.agent_pos, world.agent_dir, False, False)
    plans, frontier = {start: []}, deque([start])
    while True:
        x, y, heading, has_key, is_open = state = frontier.popleft()
        ahead = x + _HEADINGS[heading][0], y + _HEADINGS[heading][1]
        thing = getattr(world.grid.get(*ahead), "type", None)
        if thing == "goal":
            return iter([*plans[state], _FORWARD])
        is_free = thing is None or (thing == "key" and has_key) or (thing == "door" and is_open)
        moves = {
            _LEFT: (x, y, (heading - 1) % 4, has_key, is_open),
            _RIGHT: (x, y, (heading + 1) % 4, has_key, is_open),
            _FORWARD: (*ahead, heading, has_key, is_open) if is_free else state,
            _PICK_UP: (x, y, heading, has_key or thing == "key", is_open),
            _TOGGLE: (x, y, heading, has_key, is_open or (thing == "door" and has_key)),
        }
        for action, following in moves.items():
            if following not in plans:
                plans[following] = [*plans[state], action]
                frontier.append(following)


def frozen_lake(env: Any) -> Iterator[int]:
    """The best chance of crossing within the time limit, by backward induction."""
    lake = env.unwrapped
    states, actions = lake.observation_space.n, lake.action_space.n
    rewards, moves = np.zeros((states, actions)), np.zeros((states, actions, states))
    for state, action in np.ndindex(states, actions):
        for chance, following, reward, ends in lake.P[state][action]:
            rewards[state, action] += chance * reward
            moves[state, action, following] += chance * (not ends)
    values, best = np.zeros(states), []
    for _ in range(env.spec.max_episode_steps):
        q = rewards + moves @ values
        values = q.max(1)
        best.append(q.argmax(1))
    for choices in reversed(best):
        yield int(choices[lake.s])
