"""`EpisodeCollector`: whole episodes from a user's environments and policy, as padded arrays."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from ..agents.policy.sizes import shape_with_room, state_with_room
from ..configs.sets import set_configs
from ..core.errors import BadValueError, ConfigError, RunError
from ..core.experience import PREVIOUS_ACTION, STATE, Arrays
from ..core.leaves import MASK
from ..core.sequences import padded, unpadded
from ..core.sets import legal_picks, resized
from ..core.spec import EnvSpec
from ..core.trees import Tree, at_rows, flatten, map_tree, nest, part_at, unflatten
from ..envs.batched import Options, Seeds, Step, per_env_seeds
from ..envs.copies import innermost
from ..envs.masks import AUTO, mask_choice
from ..envs.pool.env_pool import EnvPool, PooledEnvs
from ..envs.serial import SerialEnvs
from ..envs.spaces import describe_spaces
from .players import move_generator, with_random_moves
from .rounds import Player, Recorder, Round, Scores, Tape, episode_limit

if TYPE_CHECKING:
    from ..agents.policy.policy import Policy

_NAME = "the collector"
_DEFAULT_MAX_STEPS = 100_000


@dataclass(frozen=True)
class Turn:
    """The episodes that need an action now. Every array has one row for each of them."""

    episodes: np.ndarray
    """Their indices in the collection."""
    time: np.ndarray
    """Steps that each has taken."""
    observation: Tree
    action_mask: np.ndarray
    """`[episode, flag]`, all True where the environment has no mask."""
    previous_action: Tree
    """At an episode's start, one less than the first category, or 0 for continuous values."""
    reward: np.ndarray
    """That the previous action earned."""
    state: Tree
    """As the policy returned it a step ago, or its initial state."""
    settings: Arrays
    """Each episode's own, such as `epsilon`."""
    seeds: list[int | None]
    """With which they were reset."""


@dataclass(frozen=True)
class Choice:
    """A policy's answer to a `Turn`."""

    action: Tree
    """A row for each episode, ready for `env.step`."""
    state: Tree = None
    outputs: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Whatever else should be recorded, such as log-probabilities."""


@dataclass(frozen=True)
class Episodes(Scores):
    """Recorded episodes, as `[time, episode, ...]` arrays with zeros past each one's end."""

    mask: np.ndarray
    """True for real steps."""
    observation: Tree
    next_observation: Tree
    action_mask: np.ndarray
    next_action_mask: np.ndarray
    action: Tree
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    """Also True at the last step of an episode that was cut."""
    outputs: Arrays
    state: Tree
    """From which the action was chosen. None if the policy has no state."""
    next_state: Tree


class EpisodeCollector(contextlib.AbstractContextManager["EpisodeCollector"]):
    """Collects one whole episode from each environment. Closing it closes them.

    envs: an `EnvPool`, or a list of Gymnasium environments to step in this process.
    policy: takes a `Turn` and returns a `Choice`. It may have an `initial_state`, and `load`.
    max_steps: where episodes are cut. The default is their time limit, or else 100,000.
    metrics: the figures from `info` that are a `sum` or a `mean` over steps, as in `env.metrics`.
    """

    def __init__(
        self,
        envs: EnvPool | Sequence[gym.Env],
        policy: Callable[[Turn], Choice],
        max_steps: int | None = None,
        metrics: Mapping[str, str] | None = None,
    ) -> None:
        if isinstance(envs, EnvPool):
            spaces = envs.spaces
        elif isinstance(envs, Sequence) and envs and all(isinstance(e, gym.Env) for e in envs):
            spaces = envs[0].observation_space, envs[0].action_space
            if len({id(innermost(one)) for one in envs}) < len(envs):
                raise ConfigError(
                    "envs: the list holds one environment twice, perhaps in other wrappers"
                )
        else:
            raise ConfigError("envs: should be an EnvPool or a list of Gymnasium environments")
        if not callable(policy):
            raise ConfigError("policy: should be callable. Wrap a trained one in EpsilonGreedy.")
        if max_steps is not None and max_steps < 1:
            raise ConfigError("max_steps: should be 1 or more")
        self._rules = rules = dict(metrics or {})
        if not all(type(name) is str and rules[name] in ("last", "sum", "mean") for name in rules):
            raise ConfigError("metrics: should give each name one of last, sum and mean")
        wanted = policy.mask if isinstance(policy, EpsilonGreedy) else AUTO
        mask = envs.mask if isinstance(envs, EnvPool) else wanted
        if mask in (AUTO, None) and wanted != AUTO:
            raise ConfigError(
                f"envs: the policy was trained with a mask, so make the pool with mask={wanted!r}"
            )
        sets = policy.sets if isinstance(policy, EpsilonGreedy) else None
        spec = describe_spaces(_NAME, *spaces, mask, scaled=False, sets=sets)
        if spec.action_space.flags:
            spec = dataclasses.replace(spec, mask_source=spec.mask_source or "info")
        self._envs = (
            PooledEnvs(_NAME, envs, spec, rules)
            if isinstance(envs, EnvPool)
            else SerialEnvs(_NAME, envs, spec, rules)
        )
        self._spec = spec
        self._policy: Any = policy
        self._max_steps = max_steps or episode_limit(self._envs, _DEFAULT_MAX_STEPS)
        self._background = ThreadPoolExecutor(1, "collector")
        self._started: Future[Episodes] | None = None
        self._closing = threading.Event()

    def collect(
        self,
        seeds: Seeds = None,
        options: Options = None,
        settings: Mapping[str, Any] | None = None,
    ) -> Episodes:
        """Plays one round. Each argument has a value for each episode, or one for all.

        One seed counts up. A shorter list of seeds than of environments gives fewer episodes.
        """
        return self._play(*self._checked(seeds, options, settings))

    def start(
        self,
        seeds: Seeds = None,
        options: Options = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        """Starts `collect` in a thread. The policy is that thread's until `fetch` has returned."""
        asked = self._checked(seeds, options, settings)
        self._started = self._background.submit(self._play, *asked, threading.main_thread())

    def fetch(self, timeout: float | None = None) -> Episodes | None:
        """What `start` collected, or None if it takes longer than `timeout`. Raises its errors."""
        started = self._started
        if started is None:
            raise RuntimeError("no collection is under way: call start first")
        try:
            started.exception(timeout)
        except TimeoutError:
            return None
        self._started = None
        return started.result()

    def load(self, weights: Any) -> None:
        """Passes weights to the policy's `load`, between collections so that no episode has two."""
        self._check_idle()
        self._policy.load(weights)

    def close(self) -> None:
        self._closing.set()
        if isinstance(self._envs, SerialEnvs):  # not under a step. A pool interrupts its own.
            self._background.shutdown()
        self._envs.close()
        self._background.shutdown()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_idle(self) -> None:
        if self._closing.is_set():
            raise RunError("the collector is closed")
        if self._started:
            raise RuntimeError("a collection is under way: call fetch first")

    def _checked(self, seeds: Any, options: Options, settings: Any) -> tuple[list, list, Arrays]:
        """The arguments of a collection, each with a value for each episode."""
        self._check_idle()
        count = len(seeds) if np.ndim(seeds) else self._envs.count
        if not 1 <= count <= self._envs.count:
            raise ValueError(f"got {count} seeds for {self._envs.count} environments")
        each = {name: np.array(value) for name, value in (settings or {}).items()}
        each = {name: one if one.ndim else np.full(count, one) for name, one in each.items()}
        for name, values in each.items():
            if len(values) != count:
                raise ValueError(f"settings[{name!r}] has {len(values)} values, not {count}")
        return *per_env_seeds(seeds, options, count), each

    def _play(
        self, seeds: list, options: list, settings: Arrays, owner: threading.Thread | None = None
    ) -> Episodes:
        round_ = Round(self._envs, seeds, options)
        player = _UserPlayer(round_, self._spec, self._policy, settings)
        for _ in round_.play(Recorder(round_, player), self._max_steps):
            # An interpreter that exits waits for our thread.
            if self._closing.is_set() or (owner and not owner.is_alive()):
                raise RunError("the collector is closed")
        return player.recorded([*self._rules])


class _UserPlayer(Player):
    """A user's policy for one player. It is asked with `Turn`s, and its `Choice`s are checked."""

    def __init__(self, round_: Round, spec: EnvSpec, policy: Any, settings: Arrays) -> None:
        self._round, self._spec, self._policy, self._settings = round_, spec, policy, settings
        count, initial = len(round_.seeds), getattr(policy, "initial_state", None)
        self._previous = spec.action_space.none((count,))
        self._state = map_tree(lambda one: np.stack([one] * count), initial)
        self._outputs: list[str] | None = None
        self._choices = Tape()

    def act(self, step: Step) -> Tree:
        envs, space = step.envs, self._spec.action_space
        turn = Turn(
            episodes=envs,
            time=self._round.times[envs],
            previous_action=at_rows(self._previous, envs),
            reward=step.input_reward[:, 0],
            state=at_rows(self._state, envs),
            settings=at_rows(self._settings, envs),
            seeds=[self._round.seeds[env] for env in envs.tolist()],
            **self._shown(step.observation),
        )
        choice = self._policy(turn)
        action = self._checked(turn, choice)
        kept = {"action": space.to_env(action), "state": at_rows(self._state, envs)}
        for leaf in space.leaves:
            leaf.of(self._previous)[envs] = leaf.of(kept["action"])
        map_tree(lambda states, new: _keep_state(envs, states, new), self._state, choice.state)
        self._choices.add(envs, kept | {"next_state": choice.state, "outputs": {**choice.outputs}})
        return at_rows(action, np.s_[:, None])

    def recorded(self, wanted: Sequence[str]) -> Episodes:
        """The round's result, once a `Recorder` has seen it to its end."""
        episodes, steps = self._round.episodes, self._choices.by_episode()
        for episode, own in zip(episodes, steps, strict=True):
            shown = self._shown(episode.rows)
            own |= at_rows(shown, np.s_[:-1])
            own |= {f"next_{name}": at_rows(one, np.s_[1:]) for name, one in shown.items()}
            own["reward"], own["terminated"], own["truncated"] = episode.step_results()
            own["mask"] = np.ones(episode.length, bool)
        return Episodes.of(episodes, wanted, **map_tree(_side_by_side, *steps))

    def _shown(self, rows: Arrays) -> dict[str, Any]:
        """The observation and the mask of `[row, player, ...]` columns, as a user gets them."""
        leaves = {padded(leaf).path: rows[leaf.name][:, 0] for leaf in self._spec.leaves}
        shape = len(next(iter(leaves.values()))), self._spec.actions
        mask = rows[MASK][:, 0] if MASK in rows else np.ones(shape, bool)
        return {"observation": nest(leaves), "action_mask": mask}

    def _checked(self, turn: Turn, choice: Choice) -> Tree:
        """The actions, as a run has them."""
        if not isinstance(choice, Choice):
            raise TypeError(f"the policy should return a Choice, not a {type(choice).__name__}")
        if (choice.state is None) != (self._state is None):
            raise ValueError(
                "a policy should return a state if, and only if, it has an initial_state"
            )
        space, count, names = self._spec.action_space, len(turn.episodes), [*choice.outputs]
        self._outputs = names if self._outputs is None else self._outputs
        if set(names) != set(self._outputs):
            raise ValueError(f"the policy's outputs were {self._outputs}, and now are {names}")
        for name, values in flatten("outputs", {**choice.outputs}).items():
            if len(values) != count:
                raise ValueError(f"the policy gave {len(values)} rows of {name}, not {count}")
        try:
            action = space.from_env(choice.action, (count,))
        except BadValueError as error:
            raise ValueError(f"the policy's {error}") from None
        if not (legal := space.allows(action, turn.action_mask)).all():
            row = legal.argmin()
            given = map_tree(lambda one: one[row].tolist(), space.to_env(action))
            raise ValueError(
                f"the policy chose the illegal action {given} in episode {turn.episodes[row]}"
            )
        return action


def _keep_state(envs: np.ndarray, states: np.ndarray, new: Any) -> None:
    new, shape = np.asarray(new), (len(envs), *states.shape[1:])
    if new.shape != shape or not np.can_cast(new.dtype, states.dtype, "same_kind"):
        raise ValueError(
            f"the policy's state is {new.dtype}{new.shape}, "
            f"and its initial_state asks for {states.dtype}{shape}"
        )
    states[envs] = new


def _side_by_side(*episodes: np.ndarray) -> np.ndarray:
    """`[time, episode, ...]`, with zeros past each episode's end."""
    longest = max(episodes, key=len)
    array = np.zeros((len(longest), len(episodes), *longest.shape[1:]), longest.dtype)
    for index, steps in enumerate(episodes):
        array[: len(steps), index] = steps
    return array


class EpsilonGreedy:
    """Plays what `load_policy` returned. An episode's setting `epsilon` overrides the default.

    Its outputs are those of a `Decision`, such as `q_values` in units of return. An episode's
    random moves follow from its seed.
    """

    def __init__(self, policy: "Policy", epsilon: float = 0.0) -> None:
        agent, shape = policy.runner.agent, policy.runner.state_shape
        agent.env.require_one_player("EpsilonGreedy")
        self.mask = mask_choice(agent.env)  # where a collector must look for the legal actions
        self.sets = set_configs(agent.env)  # and which fields hold items
        shape = shape and shape_with_room(agent.env, shape)
        self.initial_state = np.zeros(shape, np.float32) if shape else None
        # Its own, or `load` would change the caller's.
        self._policy, self._epsilon = type(policy)(type(policy.runner)(agent)), epsilon
        self.load(policy)
        # By episode. The collector keeps the rest of the memory, and would record these too.
        self._generators: dict[int, np.random.Generator] = {}
        self._stacks = {leaf: {} for leaf in agent.env.leaves if leaf.stack > 1}

    def load(self, policy: "Policy") -> None:
        """Takes the weights of another policy with the same network."""
        if not policy.runner.agent.has_network_of(self._policy.runner.agent):
            raise ValueError("that policy has another network than the one being played")
        self._policy.runner.load(policy.runner.export(), policy.runner.updates)

    def __call__(self, turn: Turn) -> Choice:
        spec, episodes, mask = self._policy.runner.agent.env, turn.episodes, turn.action_mask
        observation = turn.observation
        if spec.picked:  # from a set of any size
            spec = resized(spec, {spec.picked.name: max(1, mask.shape[1] - spec.further_actions)})
        if mask.shape[1] != spec.actions:
            raise ValueError(f"the policy has {spec.actions} actions, and the environment has not")
        epsilons = turn.settings.get("epsilon", np.full(len(episodes), self._epsilon))
        if not ((epsilons >= 0) & (epsilons <= 1)).all():
            raise ValueError("epsilon: should be between 0 and 1")
        if spec.mask_source == "observation":  # the collector may not know its key
            mask = mask & spec.mask_for(turn.observation, None, episodes.shape)
        if spec.sets:
            columns = {one.name: part_at(observation, padded(one).path) for one in spec.leaves}
            observation = unpadded(spec, columns, batched=True)
            mask = legal_picks(spec, columns | {MASK: mask}) if spec.picked else mask

        first = turn.time == 0
        state = self._policy.reader.columns_of(turn.previous_action, turn.state, len(episodes))
        for leaf, kept in self._stacks.items():
            state[leaf.name] = np.stack([kept.get(one, leaf.example(1)[0]) for one in episodes])
        decision = self._policy.step_batch(observation, state, turn.reward, mask, first)
        for leaf, kept in self._stacks.items():
            kept |= zip(episodes, map(np.copy, decision.state[leaf.name]), strict=True)

        action, chances = decision.action, {}
        for row in np.flatnonzero(epsilons).tolist():
            if first[row]:
                self._generators[episodes[row]] = move_generator(turn.seeds[row])
            chances[row] = epsilons[row], self._generators[episodes[row]]
        if chances:
            greedy = unflatten(PREVIOUS_ACTION, decision.state)
            if spec.picked:  # which the state counts as the agent does
                greedy = action - spec.action_start
            greedy = at_rows(greedy, np.s_[:, None])
            actions = with_random_moves(spec.action_space, greedy, mask[:, None], chances)
            action = spec.action_space.to_env(at_rows(actions, np.s_[:, 0]))
        if (after := decision.state.get(STATE)) is not None and spec.picked:
            no_choice = decision.state[PREVIOUS_ACTION] == spec.further_actions
            after = state_with_room(after, no_choice, spec.actions - spec.further_actions)
        return Choice(action, after, decision.outputs)
