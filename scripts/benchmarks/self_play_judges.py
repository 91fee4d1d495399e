"""The judges of `scripts/bench self-play`, which share nothing with qtroupe's own scoring.

Each plays a run's policy through the public `Policy`, in OpenSpiel or PettingZoo itself. It takes
the run's folder and the number of `games`, which exact judges ignore. It gives figures and `met`.
"""

import collections
import itertools
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pettingzoo
import pyspiel
from defaults_sides import Result, RunFailedError
from mpe2 import simple_tag_v4
from open_spiel.python.algorithms import exploitability
from open_spiel.python.policy import tabular_policy_from_callable
from scipy import stats

from qtroupe.agents import Policy, load_policy

Move = Callable[[Any], int]  # from an OpenSpiel state

EQUILIBRIUM = np.array([1, 10, 5]) / 16  # of `matrix_brps`
_FROM_THE_CENTRE = 3, 2, 4, 1, 5, 0, 6
_EARLY = 0.1  # of a run's steps
_ERRORS = 2  # standard errors that make a difference


def probabilities(policy: Policy, state: Any, seat: int) -> dict[int, float]:
    """Of each legal action. A policy that is not stochastic has 1 for its choice."""
    hidden = state.get_game().get_type().information.name != "PERFECT_INFORMATION"
    seen = state.information_state_tensor(seat) if hidden else state.observation_tensor(seat)
    policy.reset(seat=seat)
    decision = policy.step(seen, action_mask=np.array(state.legal_actions_mask(seat), bool))
    if (given := decision.outputs.get("probabilities")) is None:
        given = np.arange(state.num_distinct_actions()) == decision.action
    found = {action: float(given[action]) for action in state.legal_actions(seat)}
    if not abs((total := sum(found.values())) - 1) < 1e-4:
        raise RunFailedError(f"the legal actions have a probability of {total} in all")
    return {action: one / total for action, one in found.items()}


def nash_conv(name: str, policy: Policy) -> float:
    game = pyspiel.load_game(name)
    table = tabular_policy_from_callable(
        game, lambda state: probabilities(policy, state, state.current_player())
    )
    return float(exploitability.nash_conv(game, table))


def poker(name: str, mark: float, run: Path, games: int | None) -> Result:
    found = nash_conv(name, load_policy(run))
    return {"nash_conv": found, "met": found <= mark}


def best_response_value(policy: Policy, seat: int) -> float:
    """What the best reply earns in tic-tac-toe, against the policy in this seat."""
    values: dict[str, float] = {}

    def value(state: Any) -> float:
        if state.is_terminal():
            return state.returns()[1 - seat]
        if (board := str(state)) not in values:
            if state.current_player() == seat:
                odds = probabilities(policy, state, seat).items()
                values[board] = sum(p * value(state.child(action)) for action, p in odds if p)
            else:
                values[board] = max(value(state.child(one)) for one in state.legal_actions())
        return values[board]

    return value(pyspiel.load_game("tic_tac_toe").new_initial_state())


def tic_tac_toe(run: Path, games: int | None) -> Result:
    policy = load_policy(run)
    values = [best_response_value(policy, seat) for seat in range(2)]
    return {"best_response_to_each_seat": values, "met": max(values) <= 0}


def rock_paper_scissors(run: Path, games: int | None) -> Result:
    policy, state = load_policy(run), pyspiel.load_game("matrix_brps").new_initial_state()
    found = [list(probabilities(policy, state, seat).values()) for seat in range(2)]
    distance = float(abs(found - EQUILIBRIUM).max())
    return {"distance": distance, "probabilities": found, "met": distance <= 0.02}


def win_block_or_centre(state: Any) -> int:
    """Connect Four's rule: win, else block, else take the column nearest the centre."""
    heights, discs = [0] * 7, (set(), set())
    for turn, column in enumerate(state.history()):
        discs[turn % 2].add((column, heights[column]))
        heights[column] += 1

    def connects(own: set[tuple[int, int]], x: int) -> bool:
        return any(
            all((x + i * dx, heights[x] + i * dy) in own for i in range(first, first + 4) if i)
            for dx, dy in ((1, 0), (0, 1), (1, 1), (1, -1))
            for first in range(-3, 1)
        )

    seat, legal = state.current_player(), [x for x in _FROM_THE_CENTRE if heights[x] < 6]
    urgent = (x for own in (discs[seat], discs[1 - seat]) for x in legal if connects(own, x))
    return next(urgent, legal[0])


def search(simulations: int) -> Move:
    game, rollouts = pyspiel.load_game("connect_four"), pyspiel.RandomRolloutEvaluator(1, 0)
    settings = {"uct_c": 2, "max_memory_mb": 1000, "solve": True, "seed": 0, "verbose": False}
    return pyspiel.MCTSBot(game, rollouts, max_simulations=simulations, **settings).step


def play_connect_four(policy: Policy, opponent: Move, games: int, zoo: Any = None) -> Result:
    """The policy's shares of wins, draws and losses. Each opening is played from both seats.

    With a `zoo` environment, that makes the same moves, and gives the policy's observations.
    """
    game, results, played = pyspiel.load_game("connect_four"), collections.Counter(), set()
    openings = random.Random(0).sample(list(itertools.product(range(7), repeat=2)), 49)
    for index in range(games):
        state, seat, opening = game.new_initial_state(), index % 2, openings[index // 2 % 49]
        policy.reset(seat=seat, seed=index)
        if zoo:
            zoo.reset()
        while not state.is_terminal():
            if state.move_number() < len(opening):
                action = opening[state.move_number()]
            elif state.current_player() != seat:
                action = opponent(state)
            elif zoo:
                action = policy.step(zoo.observe(zoo.possible_agents[seat])).action
            else:
                mask = np.array(state.legal_actions_mask(), bool)
                action = policy.step(state.observation_tensor(seat), action_mask=mask).action
            state.apply_action_with_legality_check(action)
            if zoo:
                zoo.step(action)
        if zoo and [zoo.rewards[one] for one in zoo.possible_agents] != state.returns():
            raise RunFailedError(f"the two libraries disagree on the game {state.history()}")
        results[state.returns()[seat]] += 1
        played.add((seat, *state.history()))
    shares = {"wins": results[1] / games, "draws": results[0] / games}
    return shares | {"losses": results[-1] / games, "games": games, "distinct": len(played)}


def connect_four(in_pettingzoo: bool, run: Path, games: int | None) -> Result:
    policy = load_policy(run)
    zoo = pettingzoo.make("aec", "classic/connect_four-v3") if in_pettingzoo else None
    found = {"rule": play_connect_four(policy, win_block_or_centre, games or 200, zoo)}
    for size in 100, 1000:
        found[f"mcts:{size}"] = play_connect_four(policy, search(size), games or 100, zoo)
    return found | {"met": found["rule"]["wins"] >= 0.9 and found["mcts:1000"]["wins"] > 0.5}


def play_tag(predators: Path, prey: Path, games: int) -> dict[str, np.ndarray]:
    """Each side's return in each game, as the mean over its players. The seeds are always alike."""
    env = simple_tag_v4.parallel_env()
    hunts = np.array([name.startswith("adversary") for name in env.possible_agents])
    files = zip(env.possible_agents, hunts, strict=True)
    players = {name: load_policy(predators if one else prey) for name, one in files}
    returns = np.zeros((games, len(players)))
    for index in range(games):
        (seen, _), rewards = env.reset(seed=index), dict.fromkeys(players, 0.0)
        for seat, policy in enumerate(players.values()):
            policy.reset(seat=seat, seed=index * len(players) + seat)
        while env.agents:
            moves = {one: players[one].step(seen[one], rewards[one]).action for one in env.agents}
            seen, rewards, *_ = env.step(moves)
            returns[index] += [rewards[one] for one in players]
    return {"predators": returns[:, hunts].mean(1), "prey": returns[:, ~hunts].mean(1)}


def simple_tag(run: Path, games: int | None) -> Result:
    """What each side gains by its final policy, where the other keeps its early one."""
    kept = {int(one.stem.removeprefix("step-")): one for one in run.glob("policies/step-*")}
    if len(kept) < 2:
        raise RunFailedError(f"{run} needs two kept policies: lower checkpoint.policy_every")
    steps = min(kept, key=lambda one: abs(one - _EARLY * max(kept)))
    early, final, games = kept[steps], run / "last.safetensors", games or 200
    before, found = play_tag(early, early, games), {}
    for side, files in {"predators": (final, early), "prey": (early, final)}.items():
        after = play_tag(*files, games)[side]
        returns = {"early": before[side], "final": after, "gain": after - before[side]}
        found[side] = {
            name: {"mean": float(one.mean()), "standard_error": float(stats.sem(one))}
            for name, one in returns.items()
        }
    gains = [one["gain"] for one in found.values()]
    met = all(gain["mean"] > _ERRORS * gain["standard_error"] for gain in gains)
    return found | {"early_steps": steps, "met": met}
