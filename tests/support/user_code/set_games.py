"""Tasks with sets, in which a player earns 1 only if its action names the best offer's own row.

An offer is its worth and a number that means nothing. A table has them in scattered rows. Every
task raises if it gets an action for a row without an offer, or for one that its mask forbids.
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

OFFERS, CUE, PADDING, STEPS = "observation['offers']", "observation['cue']", -1.0, 6
PICKS = {"sequence": {"further_actions": 1}, "table": {"padding": PADDING}}


def settings(name, form="table", pick=True, **kwargs):
    """The config of a task."""
    named = PICKS[form] | {"pick": True} if pick else PICKS[form] if form == "table" else {}
    library = "gymnasium" if "Shop" in name else "pettingzoo"
    env = {"id": f"set_games:{name}", "library": library, "sets": {"offers": named}}
    return {"env": env | {"kwargs": {"form": form} | kwargs}}


class Stall:
    """One player's offers. The action after their rows is to wait, which is right without any.

    With `recall`, a cue at the first step says whether the best offer is the lowest, and only later
    steps pay.
    """

    def __init__(self, form="table", room=7, mask=None, recall=False, width=1):
        self.form, self.room, self.mask_in, self.recall, self.width = (
            form,
            room,
            mask,
            recall,
            width,
        )
        offers = spaces.Box(-1, 1, (room, 2))
        if form == "sequence":
            offers = spaces.Sequence(spaces.Box(0, 1, (2,)))
        fields = {"offers": offers, "cue": spaces.Box(-1, 1, (width,))}
        fields |= {"action_mask": spaces.MultiBinary(room + 1)} if mask == "observation" else {}
        self.observations, self.actions = spaces.Dict(fields), spaces.Discrete(room + 1)

    def start(self, rng):
        self.rng, self.time, self.sign = rng, -1, rng.choice([-1, 1]) if self.recall else 1
        self.deal()

    def deal(self):
        rng, self.time = self.rng, self.time + 1
        count = rng.integers(self.room + 1)
        self.rows = rng.permutation(self.room if self.form == "table" else count)[:count]
        self.table = np.full((self.room, 2), PADDING, np.float32)
        worths = (1 + rng.permutation(self.room)[:count]) / self.room
        self.table[self.rows] = np.stack([worths, rng.random(count)], 1)
        self.mask = np.append(rng.random(self.room) < (0.7 if self.mask_in else 1), True)
        legal = [row for row in self.rows if self.mask[row]]
        self.best = max(legal, key=lambda row: self.sign * self.table[row, 0], default=self.room)

    def observation(self):
        offers = self.table.copy()
        offers = offers if self.form == "table" else tuple(offers[: len(self.rows)])
        seen = {"offers": offers, "cue": np.full(self.width, self.sign * (not self.time), "f4")}
        return seen | (
            {"action_mask": self.mask.astype("i1")} if self.mask_in == "observation" else {}
        )

    def info(self):
        return {"action_mask": self.mask.astype("i1")} if self.mask_in == "info" else {}

    def take(self, action):
        assert self.mask[action] and action in (*self.rows, self.room), "an illegal pick"
        reward = float(action == self.best and not (self.recall and not self.time))
        self.deal()
        return reward


class Shop(gym.Env):
    def __init__(self, steps=STEPS, **options):
        self.stall, self.steps = Stall(**options), steps
        self.observation_space, self.action_space = self.stall.observations, self.stall.actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stall.start(self.np_random)
        return self.stall.observation(), self.stall.info()

    def step(self, action):
        stall, reward = self.stall, self.reward(action)
        return stall.observation(), reward, stall.time == self.steps, False, stall.info()

    def reward(self, action):
        return self.stall.take(action)


class BiddingShop(Shop):
    """The action is a bid, which should be the best offer's worth. If it is `compound`, it also
    says whether there are more than 3 offers."""

    def __init__(self, compound=False, **options):
        super().__init__(**options)
        bid, self.compound = spaces.Box(0, 1, (1,)), compound
        self.action_space = spaces.Dict(bid=bid, many=spaces.Discrete(2)) if compound else bid

    def reward(self, action):
        stall, bid = self.stall, action["bid"] if self.compound else action
        error = abs(bid[0] - stall.table[:, 0].max(initial=0))
        error += self.compound and action["many"] != (len(stall.rows) > 3)
        stall.deal()
        return 1 - float(error)


def shops(num_envs, mode="NextStep", vector_room=None, **options):
    options |= {"room": vector_room} if vector_room else {}
    return gym.vector.SyncVectorEnv([lambda: Shop(**options)] * num_envs, autoreset_mode=mode)


gym.register(
    "Shops-v0", lambda mode=None, vector_room=None, **rest: Shop(**rest), vector_entry_point=shops
)
gym.register("OnlyShops-v0", vector_entry_point=shops)


class _Market:
    """Two players, each at its own stall. With `pay`, a hit is `shared`, or its `rival` loses it.

    `leaves` says how the second leaves after its second move. `options` of the second's own stall
    are in `second`.
    """

    metadata = {"name": "market"}
    render_mode = None

    def __init__(self, pay="own", leaves=None, second=None, **options):
        self.possible_agents, self.pay, self.leaves = ["player_0", "player_1"], pay, leaves
        stalls = Stall(**options), Stall(**options | (second or {}))
        self.stalls = dict(zip(self.possible_agents, stalls, strict=True))
        self.rng = np.random.default_rng()

    def observation_space(self, agent):
        return self.stalls[agent].observations

    def action_space(self, agent):
        return self.stalls[agent].actions

    def observe(self, agent):
        return self.stalls[agent].observation()

    def start(self, seed):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents = self.possible_agents.copy()
        for stall in self.stalls.values():
            stall.start(self.rng)
        self.settle({})

    def settle(self, actions):
        hits = {agent: self.stalls[agent].take(action) for agent, action in actions.items()}
        share, total = {"own": 0, "shared": 1, "rival": -1}[self.pay], sum(hits.values())
        own = {agent: hits.get(agent, 0.0) for agent in self.agents}
        self.rewards = {agent: hit + share * (total - hit) for agent, hit in own.items()}
        over = all(self.stalls[agent].time == STEPS for agent in self.agents)
        gone = {one: one == "player_1" and self.stalls[one].time == 2 for one in self.agents}
        self.terminations = {
            one: over or (gone[one] and self.leaves == "terminated") for one in gone
        }
        self.truncations = {one: gone[one] and self.leaves == "truncated" for one in gone}
        self.infos = {agent: self.stalls[agent].info() for agent in self.agents}

    def close(self):
        pass


class AtOnce(_Market, ParallelEnv):
    """It can also have the second player be `away` for two steps."""

    def reset(self, seed=None, options=None):
        self.start(seed)
        return {agent: self.observe(agent) for agent in self.agents}, self.infos

    def step(self, actions):
        time = self.stalls["player_0"].time
        if self.leaves == "away" and time == 3:
            self.agents = self.possible_agents.copy()
            self.stalls["player_1"].time = time + 1
        self.settle(actions)
        seen = {agent: self.observe(agent) for agent in self.agents}
        self.agents = [one for one in seen if not (self.terminations[one] or self.truncations[one])]
        if self.leaves == "away" and time == 1:
            self.agents = self.agents[:1]
        return seen, self.rewards, self.terminations, self.truncations, self.infos


class InTurn(_Market, AECEnv):
    def reset(self, seed=None, options=None):
        self.start(seed)
        self.agent_selection = self.agents[0]
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)
            return
        self.settle({mover: action})
        self.agent_selection = self.agents[(self.agents.index(mover) + 1) % len(self.agents)]
        self._deads_step_first()


def best_offer(observation, action_mask):
    """A player that is never wrong, for a table."""
    worths = np.where(action_mask[:-1], observation["offers"][:, 0], 0)
    return int(worths.argmax()) if worths.any() else len(worths)
