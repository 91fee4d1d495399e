"""Remote inference against local, and the server among slow, dead and wrong clients."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import psutil
import pytest
from support.commands import alive, until
from support.experience import algorithms, defaults
from support.inference import FILM, check_remote_against_local
from support.policies import save
from support.rig import ScriptedPolicy, plan_for

from qtroupe.actors import InferenceClient, InferenceServer
from qtroupe.actors.inference import Batcher
from qtroupe.agents import load_policy
from qtroupe.core.errors import ConfigError, RunError
from qtroupe.core.experience import Version, Weights
from qtroupe.core.seeds import dump_generator
from qtroupe.launch import train
from qtroupe.protocol.keys import write_keys
from qtroupe.protocol.messages import Explore, FirstErrors, GetFirstErrors, Infer, Inferred
from qtroupe.protocol.sockets import Client, RefusedError, Server
from qtroupe.protocol.weights import WeightsReader
from qtroupe.tools.status import fetch_status


@defaults
@algorithms
def test_remote_experience_equals_local_across_restarts_of_the_server(defaults, algorithm):
    check_remote_against_local(algorithm=algorithm, **defaults)


def rows_of(value, count):
    return {
        "observation": np.full((count, 1, 3), value, "f"),
        "previous_action": np.zeros((count, 1), int),
        "reward": np.zeros((count, 1), "f"),
    }


def exploring(**changes):
    """For two environments."""
    fields = {"first": np.ones(2, bool).tobytes(), "envs": np.arange(2).tobytes(), "carried": {}}
    return Explore(**fields | {"rng": dump_generator(np.random.default_rng(0))} | changes)


def new_items(**changes):
    """Two transitions, with errors 1 + 0.5 · 5 − 0 and 1 + 0.5 · 11 − 3. None drops a column."""
    q = np.arange(6, dtype="f").reshape(1, 2, 1, 3)
    columns = {"action": np.zeros((1, 2, 1), int), "outputs/q": q, "next_outputs/q": 2 * q + 1}
    columns |= {"return": np.ones((1, 2, 1), "f"), "discount": np.full((1, 2, 1), 0.5, "f")}
    columns = {name: one for name, one in (columns | changes).items() if one is not None}
    return GetFirstErrors(columns=columns)


class Served:
    """With `in_a_run` it has a learner, which never answers, and explores with held actions."""

    def __init__(self, transport, in_a_run=False, **options):
        plan = plan_for("Spell", inference=options, actors={"envs": 4, "hold": 5})
        self.sizes = sizes = []

        class Counting(ScriptedPolicy):
            def q_values(self, rows):
                sizes.append(len(rows["observation"]))
                return super().q_values(rows)

        server = Server(transport, "inproc://inference")
        self.learner = Server(transport, "inproc://learner")
        learner = WeightsReader(transport, self.learner.address) if in_a_run else None
        self.batcher = Batcher(Counting(plan.agent), server, plan.config.inference, learner)
        self.batcher.load(Weights(Version("learner", 1), 0, {}))
        self.clients = [Client(transport, server.address, "inference") for _ in range(3)]

    def ask(self, client, count, explore=None, **changes):
        rows = rows_of(client, count) | changes
        self.clients[client].send(Infer(rows=rows, state=None, explore=explore))

    def answer(self, client):
        return self.clients[client].receive(Inferred, 0)


def test_batches_are_bounded_and_weights_change_between_them(transport):
    served = Served(transport, batch_size=5)
    for client, count in enumerate([2, 3, 9]):
        served.ask(client, count)
    served.batcher.step(0)
    served.batcher.load(Weights(Version("learner", 2), 0, {}))
    served.batcher.step(0)
    answers = [served.answer(client) for client in range(3)]
    assert served.sizes == [5, 9] and [answer.version.updates for answer in answers] == [1, 1, 2]
    for answer in answers:
        assert (answer.action["action"] == answer.decision["q_values"].argmax(-1)).all()


def test_a_silent_actor_is_waited_for_once_and_only_until_the_deadline(transport):
    served = Served(transport, max_wait=0.3)

    def seconds_for(*clients):
        started = time.monotonic()
        for client in clients:
            served.ask(client, 1)
        served.batcher.step(5)
        assert all(served.answer(client) for client in clients)
        return time.monotonic() - started

    waits, serve = [], served.batcher._server.serve
    served.batcher._server.serve = lambda *given: waits.append(given[1]) or serve(*given)
    seconds_for(0, 1), seconds_for(0, 1)
    assert waits == [5, 5]
    assert seconds_for(0) >= 0.3 and max(waits[3:]) <= 0.3
    waits.clear()
    for clients in ([0], [0, 1], [0]):  # the second has shown itself to be slow
        seconds_for(*clients)
    assert waits == [5] * 3


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"observation": np.full((2, 1, 3), np.nan, "f")}, "observation is NaN"),
        ({"observation": np.zeros((2, 1, 4), "f")}, r"observation is float32\(2, 1, 4\)"),
        ({"action_mask": np.ones((2, 1, 9), bool)}, "action_mask is bool"),
        ({"other": np.zeros(2)}, "columns are"),
    ],
)
def test_a_bad_request_fails_alone(transport, changes, reason):
    served = Served(transport)
    served.ask(0, 2, **changes)
    served.ask(1, 2)
    served.batcher.step(0)
    with pytest.raises(RefusedError, match=reason):
        served.answer(0)
    assert served.answer(1) and served.sizes == [2]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"first": bytes(3)}, "not for 2 environments"),
        ({"envs": b""}, "not for 2 environments"),
        ({"envs": bytes(15)}, "multiple of element size"),
        ({"envs": np.array([0, 4]).tobytes()}, "out of bounds"),
        ({"rng": b""}, "ValueError"),
        ({"rng": bytes(100)}, "ValueError"),
        ({"rng": b"\xff" * 64}, "OverflowError"),
        ({"carried": {"steps_left": np.zeros((3, 1), int)}}, r"steps_left was int64\(3, 1\)"),
        ({"carried": {"steps_left": np.zeros((2, 1), "f")}}, "steps_left was float32"),
    ],
)
def test_a_bad_request_to_explore_fails_alone(transport, changes, reason):
    served = Served(transport, in_a_run=True)

    def drawn():
        answer = served.answer(1)
        return answer.action["action"].tolist(), answer.carried["steps_left"].tolist(), answer.rng

    served.ask(1, 2, exploring())
    served.batcher.step(0)
    undisturbed = drawn()
    served.ask(0, 2, exploring(**changes))
    served.ask(1, 2, exploring())
    served.batcher.step(0)
    with pytest.raises(RefusedError, match=reason):
        served.answer(0)
    assert drawn() == undisturbed
    served.ask(0, 2, exploring())
    served.batcher.step(0)
    assert served.answer(0) and served.batcher.counters()["refused_requests"] == 1


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"return": None}, "KeyError: 'return'"),
        ({"next_outputs/q": None}, "KeyError: 'q'"),
        ({"action": None}, "refused"),
        ({"action": np.zeros((1, 2, 1), "f")}, "refused"),
        ({"action": np.full((1, 2, 1), 99)}, "out of bounds"),
        ({"discount": np.ones((1, 3, 1), "f")}, "refused"),
    ],
)
def test_a_bad_request_for_first_errors_fails_alone(transport, changes, reason):
    served = Served(transport, in_a_run=True)
    served.clients[0].send(new_items(**changes))
    served.clients[1].send(new_items())
    served.ask(2, 2, exploring())
    served.batcher.step(0)
    with pytest.raises(RefusedError, match=reason):
        served.clients[0].receive(FirstErrors, 0)
    assert served.clients[1].receive(FirstErrors, 0).errors.tolist() == [[[3.5], [3.5]]]
    assert served.answer(2) and served.batcher.counters()["refused_requests"] == 1


def test_the_server_alone_neither_explores_nor_computes_first_errors(tmp_path, transport, address):
    save(tmp_path / "policy", plan_for("Spell"))
    asking = Infer(rows=rows_of(1, 2), state=None, explore=exploring())
    with InferenceServer(load_policy(tmp_path / "policy"), address):
        client = Client(transport, address, "inference")
        for request in (asking, new_items()):
            with pytest.raises(RefusedError, match="no request for this inference server"):
                client.call(request, (Inferred, FirstErrors), 30)
        assert client.call(Infer(rows=asking.rows, state=None), Inferred, 30)


def test_the_server_alone_answers_threads_as_load_policy_would(tmp_path):
    options = {"algorithm": "r2d2", "agent__value_rescaling": True}
    kwargs = FILM | {"start": 2, "episodes": [(12, True)]}
    plan = plan_for("Spell", kwargs, **options)
    arrays = save(tmp_path / "policy", plan)
    write_keys(keys := tmp_path / "keys")

    def play(seed):
        policy, env = load_policy(tmp_path / "policy"), gym.make("Spell-v0", **kwargs)
        (observation, info), reward, answer = env.reset(seed=seed), 0.0, None
        with InferenceClient(server.address, key_file=keys) as client:
            for _ in range(12):
                memory = (answer.state, answer.action, [reward]) if answer else ()
                answer = client.step(observation[None], *memory, action_mask=[info["action_mask"]])
                decision = policy.step(observation, reward, info["action_mask"])
                assert answer.q_values[0] == pytest.approx(decision.q_values, abs=1e-4)
                assert answer.action[0] == decision.action
                observation, reward, *_, info = env.step(decision.action)
        return answer.version

    with InferenceServer(load_policy(tmp_path / "policy"), key_file=keys) as server:
        with ThreadPoolExecutor(3) as threads:
            assert list(threads.map(play, range(3))) == [0] * 3
        save(tmp_path / "policy", plan, {name: -array for name, array in arrays.items()})
        assert server.load(load_policy(tmp_path / "policy")) == play(0) == 1
        network, server._batcher._runner = (
            server._batcher._runner,
            ScriptedPolicy(server._agent),
        )
        with InferenceClient(server.address, key_file=keys) as client:
            with (
                pytest.MonkeyPatch.context() as patch,
                pytest.raises(RunError, match="pass failed"),
            ):
                patch.setattr(ScriptedPolicy, "forward", None)
                client.step(np.zeros((1, 3)), action_mask=None)
            server._batcher._runner = network
            assert client.step(np.zeros((1, 3)), action_mask=None).version == 1
        with pytest.raises(RunError, match="no answer"):
            InferenceClient(server.address, timeout=0.2)  # without the keys
    with pytest.raises(ConfigError, match="key_file"):
        InferenceServer(load_policy(tmp_path / "policy"), "tcp://0.0.0.0:*")


def test_the_public_classes_cost_an_actor_nothing_and_import_no_torch():
    code = """
import sys, qtroupe.actors.actor
assert not {"qtroupe.evaluation.collector", "qtroupe.actors.serving"} & sys.modules.keys()
from qtroupe.actors import *
from qtroupe.envs import EnvPool
assert EpisodeCollector and InferenceClient and "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-Pc", code]).returncode == 0


@pytest.mark.slow
def test_a_run_with_pools_and_two_servers_survives_a_kill_and_actors_load_no_torch(commands):
    tree = {
        "algorithm": "r2d2",
        "env.id": "known_envs:Cue-v0",
        "agent": {
            "gamma": 0.9,
            "sequence_length": 3,
            "burn_in": 0,
            "network": {"hidden": [16], "lstm": 16},
        },
        "actors": {"count": 2, "envs": 8, "workers": 1, "inference": "remote"},
        "inference.count": 2,
        "learner.lr": 5e-3,
        "evaluation.every": 1000,
    }
    run = commands.fork("train", commands.config(tree), "--run-dir", "run")
    commands.wait_for_updates()
    pids = commands.pids()

    def has_torch(role):
        return any("libtorch" in one.path for one in psutil.Process(pids[role, 0]).memory_maps())

    assert has_torch("inference") and not has_torch("actor")
    workers = [
        child.pid for index in (0, 1) for child in psutil.Process(pids["actor", index]).children()
    ]
    os.kill(pids["inference", 1], signal.SIGKILL)

    def recovered():
        rows = {
            (row["role"], row["index"]): row
            for row in fetch_status(str(commands.run_dir), None)["roles"]
        }
        server = rows["inference", 1]
        return server["restarts"] == 1 and server["counters"].get("answered_steps", 0) > 100

    def actors_weights():
        rows = fetch_status(str(commands.run_dir), None)["roles"]
        return min(row["counters"]["weights_updates"] for row in rows if row["role"] == "actor")

    until(recovered)
    for _ in range(2):
        until(lambda old=actors_weights(): actors_weights() > old)  # noqa: B008
    until(lambda: any(row["eval_return"] == 2 for row in commands.metrics("evaluation")))
    assert [commands.pids()["actor", index] for index in (0, 1)] == [
        pids["actor", index] for index in (0, 1)
    ]
    run.send_signal(signal.SIGINT)
    assert run.wait(60) == 130 and not commands.survivors()
    assert len(workers) == 2
    until(lambda: not any(map(alive, workers)), 10)


def test_an_inline_run_with_remote_inference_repeats_itself(tmp_path):
    config = {
        "env.id": "known_envs:Cue-v0",
        "actors": {"count": 2, "envs": 4, "inference": "remote"},
    }
    config |= {
        "replay.warmup": 50,
        "learner.batch_size": 16,
        "replay.ratio": 1,
        "stop.env_steps": 500,
    }
    runs = [train(config, run_dir=tmp_path / name, inline=True, quiet=True) for name in "ab"]
    first, second = ((run.run_dir / "last.safetensors").read_bytes() for run in runs)
    assert runs[0].updates > 10 and first == second
