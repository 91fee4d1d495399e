"""Trains OpenSpiel's own NFSP or Deep CFR on Leduc poker, and prints its NashConv as JSON.

Usage: peer_open_spiel.py nfsp|deep-cfr SECONDS SEED THREADS. Only training is on the clock.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import pyspiel
import torch
from open_spiel.python import rl_environment
from open_spiel.python.algorithms import exploitability
from open_spiel.python.policy import tabular_policy_from_callable
from open_spiel.python.pytorch import deep_cfr, nfsp

Trained = tuple[Callable[[Any], dict[int, float]], dict[str, int]]  # a policy, and the work done

# From OpenSpiel's examples/nfsp_leduc_pytorch.py.
NFSP = {
    "hidden_layers_sizes": [128],
    "replay_buffer_capacity": 200_000,
    "reservoir_buffer_capacity": 2_000_000,
    "min_buffer_size_to_learn": 1000,
    "anticipatory_param": 0.1,
    "batch_size": 128,
    "learn_every": 64,
    "rl_learning_rate": 0.01,
    "sl_learning_rate": 0.01,
    "optimizer_str": "sgd",
    "loss_str": "mse",
    "update_target_network_every": 19_200,
    "discount_factor": 1.0,
    "epsilon_decay_duration": 20_000_000,
    "epsilon_start": 0.06,
    "epsilon_end": 0.001,
}
# What its examples/deep_cfr_pytorch.py recommends, in place of the small ones that it has for Kuhn.
DEEP_CFR = {
    "policy_network_layers": (64, 64, 64),
    "advantage_network_layers": (64, 64, 64),
    "num_traversals": 1500,
    "batch_size_advantage": 2048,
    "batch_size_strategy": 2048,
    "reinitialize_advantage_networks": True,
    "learning_rate": 1e-3,
    "memory_capacity": 1_000_000,
    "advantage_network_train_steps": 750,
}
_POLICY_STEPS, _STEPS_PER_CALL = 5000, 10


def train_nfsp(game: Any, deadline: float, seed: int) -> Trained:
    env, episodes = rl_environment.Environment(game), 0
    env.seed(seed)
    sizes = game.information_state_tensor_size(), game.num_distinct_actions()
    agents = [nfsp.NFSP(seat, *sizes, seed=10 * seed + 3 * seat, **NFSP) for seat in range(2)]
    while time.monotonic() < deadline:
        step, episodes = env.reset(), episodes + 1
        while not step.last():
            step = env.step([agents[step.current_player()].step(step).action])
        for agent in agents:
            agent.step(step)

    def average_policy(state: Any) -> dict[int, float]:
        env.set_state(state)
        agent = agents[state.current_player()]
        with agent.temp_mode_as(nfsp.MODE.AVERAGE_POLICY):
            found = agent.step(env.get_time_step(), is_evaluation=True).probs
        return {action: found[action] for action in state.legal_actions()}

    return average_policy, {"episodes": episodes}


def train_deep_cfr(game: Any, deadline: float, seed: int) -> Trained:
    """Iterates while that leaves time for the policy network's steps, which then get the rest."""
    once = {"num_iterations": 1, "policy_network_train_steps": _STEPS_PER_CALL}
    solver = deep_cfr.DeepCFRSolver(game, seed=seed, **once, **DEEP_CFR)
    iterations, steps, needed = 0, 0, 0.0
    while not iterations or time.monotonic() + needed < deadline:
        iteration = seconds_of(solver.solve)
        call = seconds_of(solver._learn_strategy_network)  # which slows as the memory fills
        iterations, needed = iterations + 1, iteration + call * _POLICY_STEPS / _STEPS_PER_CALL
    solver._reinitialize_policy_network()
    while time.monotonic() < deadline:
        solver._learn_strategy_network()
        steps += _STEPS_PER_CALL
    return solver.action_probabilities, {"iterations": iterations, "policy_steps": steps}


def seconds_of(call: Callable[[], object]) -> float:
    started = time.monotonic()
    call()
    return time.monotonic() - started


def main(name: str, seconds: str, seed: str, threads: str) -> None:
    torch.set_num_threads(int(threads))
    torch.optim.SGD([torch.zeros(1)])  # since the first optimiser imports more of torch
    game, train = pyspiel.load_game("leduc_poker"), {"nfsp": train_nfsp, "deep-cfr": train_deep_cfr}
    started = time.monotonic()
    policy, work = train[name](game, started + float(seconds), int(seed))
    took = round(time.monotonic() - started, 1)
    table = tabular_policy_from_callable(game, policy)
    rows = table.action_probability_array
    rows /= rows.sum(1, keepdims=True)  # Deep CFR's softmax includes the illegal actions
    print(json.dumps({"nash_conv": exploitability.nash_conv(game, table), "seconds": took} | work))


if __name__ == "__main__":
    main(*sys.argv[1:])
