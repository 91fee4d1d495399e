"""PettingZoo games with sides: one that follows a script, one of unlike roles, and small duels."""

import random
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

SEATS = range(3)


class Game:
    """A game for both interfaces. It has `observe`, `begin`, `play` and, for turns, `mover`."""

    metadata, render_mode = {}, None

    def observation_space(self, agent):
        return self.seen

    def action_space(self, agent):
        return self.moves

    def info(self, agent):
        return {}

    def mover(self):
        return self.agents[self.t % len(self.agents)]

    def start(self, seed):
        if seed is not None:
            self.name, self.episode, self.rng = seed, -1, random.Random(seed)
        self.episode, self.t, self.agents = self.episode + 1, 0, list(self.possible_agents)
        self.begin()

    def begin(self):
        pass

    def advance(self, actions):
        """`play` gives the rewards, and how each agent ends that does."""
        self.t += 1
        rewards, ends = self.play(actions)
        flags = [{one: ends.get(one) == how for one in self.agents} for how in ("dies", "is cut")]
        return dict.fromkeys(self.agents, 0) | rewards, *flags

    def each(self, function):
        return {one: function(one) for one in self.agents}

    def over(self, flag):
        return dict.fromkeys(self.agents * flag, "dies")


class AtOnce(ParallelEnv):
    def reset(self, seed=None, options=None):
        self.start(seed)
        return self.each(self.observe), self.each(self.info)

    def step(self, actions):
        assert actions.keys() == set(self.agents)
        rewards, dead, cut = self.advance(actions)
        result = self.each(self.observe), rewards, dead, cut, self.each(self.info)
        self.agents = [one for one in self.agents if not (dead[one] or cut[one])]
        return result


class InTurn(AECEnv):
    def reset(self, seed=None, options=None):
        self.start(seed)
        self.settle(*(dict.fromkeys(self.agents, 0) for _ in "abc"))

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)
        else:
            self.settle(*self.advance({mover: action}))

    def settle(self, *outcome):
        self.rewards, self.terminations, self.truncations = outcome
        self._cumulative_rewards, self.infos = dict(self.rewards), self.each(self.info)
        self.agent_selection, self._skip_agent_selection = self.mover(), None
        self._deads_step_first()


class Scene(NamedTuple):
    """One moment of a script, by seat."""

    paid: dict  # for the step that led here
    ends: dict  # who "dies" or "is cut" here. Others leave without a word
    present: list  # who plays on from here, or would if the game went on
    mover: int  # where they take turns


def script(game, episode):
    rng, scenes, present = random.Random(f"{game} {episode}"), [], []
    length, ending = rng.randint(1, 12), rng.choice(["dies", "is cut"])
    for t in range(length + 1):
        ends = dict.fromkeys(present, ending) if t == length else {}
        if t < length:
            anchor = rng.choice(present or SEATS)
            after = [one for one in SEATS if one == anchor or rng.random() < 0.7]
            gone = [one for one in present if one not in after]
            ends, present = {one: rng.choice(["dies", "is cut", None]) for one in gone}, after
        paid = {one: 10_000 * game + 100 * one + t for one in SEATS if t and rng.random() < 0.6}
        scenes.append(Scene(paid, ends, present, rng.choice(present)))
    return scenes


def due_action(game, episode, seat, t):
    return (game + episode + 2 * seat + t) % 5


class Scripted(Game):
    """Follows its `script`. An observation spells out (game, episode, seat, time), the action must
    be the `due_action`, and the mask forbids only the one after that."""

    possible_agents = list(SEATS)
    seen, moves = spaces.Box(0, np.inf, (4,)), spaces.Discrete(5)

    def spell(self, agent):
        return self.name, self.episode, agent, self.t

    def observe(self, agent):
        return np.float32(self.spell(agent))

    def info(self, agent):
        return {"action_mask": np.arange(5) != (due_action(*self.spell(agent)) + 1) % 5}

    def mover(self):
        return self.scenes[self.t].mover

    def begin(self):
        self.scenes = script(self.name, self.episode)
        self.agents = list(self.scenes[0].present)

    def advance(self, actions):
        if self.strict:
            assert actions == {one: due_action(*self.spell(one)) for one in actions}
        return super().advance(actions)

    def play(self, actions):
        scene = self.scenes[self.t]
        self.agents = [one for one in SEATS if one in scene.present or scene.ends.get(one)]
        return scene.paid, scene.ends

    def __init__(self, strict=False):
        self.strict = strict


class ScriptedAtOnce(Scripted, AtOnce):
    pass


class ScriptedInTurn(Scripted, InTurn):
    pass


class Roles(Game):
    """Each role sees a cue from 0 to 2 in its own way, and takes 1 from each of the others by
    answering it in its own way. A mask forbids the last choice. `roles` picks who plays."""

    SPACES = {
        "painter": (spaces.Box(0, 255, (6, 6, 1), np.uint8), spaces.Box(2, 5, (1,))),
        "reader": (
            spaces.Dict(cue=spaces.Discrete(3, start=4), action_mask=spaces.MultiBinary(4)),
            spaces.Discrete(4, start=1),
        ),
        "counter": (spaces.Discrete(9), spaces.Discrete(4)),
        "walker": (spaces.Box(0, 1, (3,)), spaces.Discrete(3)),
        "runner": (spaces.Box(0, 1, (4,)), spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)])),
    }
    MASK = np.int8([1, 1, 1, 0])

    def __init__(self, roles=("painter", "reader", "counter")):
        self.possible_agents = list(roles)

    def observation_space(self, agent):
        return self.SPACES[agent][0]

    def action_space(self, agent):
        return self.SPACES[agent][1]

    def begin(self):
        self.cues = self.each(lambda _: self.rng.randrange(3))

    def observe(self, agent):
        cue, space = self.cues[agent], self.observation_space(agent)
        if agent == "painter":
            return np.full(space.shape, 100 * cue, np.uint8)
        if agent == "reader":
            return {"cue": 4 + cue, "action_mask": self.MASK}
        return 3 * cue if agent == "counter" else np.eye(space.shape[0], dtype=np.float32)[cue]

    def info(self, agent):
        return {"legal_actions": [0, 1, 2]} if agent == "counter" else {}

    def answer(self, agent, action):
        """The cue that an action stands for."""
        assert self.action_space(agent).contains(action), (agent, action)
        if agent == "painter":
            return min(int(action[0] - 2), 2)
        cue = action[1] if agent == "runner" else action - (agent == "reader")
        assert cue < 3
        return cue

    def play(self, actions):
        right = [one for one, move in actions.items() if self.answer(one, move) == self.cues[one]]
        self.begin()
        rewards = self.each(lambda one: len(self.agents) * (one in right) - len(right))
        return rewards, self.over(self.t == 6)


class RolesAtOnce(Roles, AtOnce):
    pass


class RolesInTurn(Roles, InTurn):
    pass


def knows_its_cue(observation, seat):
    """The best play of `Roles`' usual three."""
    if seat == 0:
        return np.float32([2.5 + observation[0, 0, 0] / 100])
    return observation["cue"] - 3 if seat == 1 else observation // 3


class Lottery(Game, AtOnce):
    """After `length` steps, one of the `winners`, each a list of seats, gets 1, and the rest −1.

    Half of the time, the seat `mortal` has died before, and gets nothing.
    """

    seen, moves = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, names, winners, length=3, mortal=None):
        self.possible_agents, self.winners = names, winners
        self.length, self.mortal = length, mortal

    def observe(self, agent):
        return np.float32([0])

    def play(self, actions):
        names = self.possible_agents
        if self.t < self.length:
            dies = self.mortal is not None and self.t == 1 and self.rng.random() < 0.5
            return {}, {names[self.mortal]: "dies"} if dies else {}
        won = self.rng.choice(self.winners)
        return self.each(lambda one: 1 if names.index(one) in won else -1), self.over(True)


class Duel(Game, InTurn):
    """Rock, paper, scissors in turns. The first move may be `shown`, and each may hold a `card`."""

    possible_agents = ["first", "second"]
    seen, moves = spaces.MultiDiscrete([4, 5]), spaces.Discrete(3)

    def __init__(self, shown=False, card=False):
        self.shown, self.card = shown, card

    def begin(self):
        self.played, self.cards = [], self.each(lambda _: self.rng.randrange(5) * self.card)

    def observe(self, agent):
        return np.array([self.played[0] if self.shown and self.played else 3, self.cards[agent]])

    def play(self, actions):
        self.played += actions.values()
        won = (self.played[0] - self.played[-1] + 1) % 3 - 1
        return {"first": won, "second": -won}, self.over(self.t == 2)
