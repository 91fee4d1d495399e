"""Simulators that hold a lock or a port: one copy for a whole run, or an index for each."""

import itertools
import os
import signal

import pytest
from known_simulators import events
from support.commands import until
from support.coordinated import Run

from qtroupe.configs.loading import dump_config, load_config
from qtroupe.core import seeds
from qtroupe.envs.copies import first_index
from qtroupe.launch import ConfigError, RunError, resume, train
from qtroupe.launch.training import coordinate
from qtroupe.protocol.membership import Membership
from qtroupe.tools.check import check
from qtroupe.tools.dataset import collect_dataset
from qtroupe.tools.evaluation import PlayRequest, evaluate_run

pytestmark = pytest.mark.usefixtures("forked_workers")

SINGLE = {"env.single_copy": True}
INDEXED = {"env.index_kwarg": "port", "env.kwargs.port": 9000}


def simulator(folder, **kwargs):
    return {
        "env": {"id": "known_simulators:Simulator", "kwargs": {"folder": str(folder)} | kwargs},
        "agent": {"n_step": 1, "gamma": 0.5, "network": {"hidden": [16]}},
        "actors": {"envs": 2, "hold": 1},
        "replay": {"warmup": 64, "ratio": 8},
        "learner": {"batch_size": 32, "lr": 1e-2, "device": "cpu"},
        "evaluation": {"episodes": 3, "envs": 2, "every": 100},
        "stop": {"env_steps": 500},
    }


def episodes(folder):
    """The seed (0 for none) and the length of each."""
    played = []
    for kind, _, value in events(folder):
        if kind == "reset":
            played.append([value, 0])
        elif kind == "step":
            played[-1][1] = value
    return played


@pytest.mark.slow
def test_one_copy_is_trained_resumed_and_evaluated_inline(tmp_path, monkeypatch):
    run = tmp_path / "run"
    summary = train(simulator(tmp_path), SINGLE, run_dir=run, inline=True)
    assert (summary.env_steps, summary.final_eval_return) == (500, 5)
    assert len(events(tmp_path, "open")) == 2  # the probe's, and one for the whole run

    scoring = range(seeds.evaluation_seed(0), seeds.evaluation_seed(0) + 3)
    played = [one for one in episodes(tmp_path)[1:] if one[1]]
    training = [length for seed, length in played if seed < scoring[0]]
    assert training == [5] * 100, "evaluation cut an episode, or was counted as training"
    after = [b for (a, _), (b, _) in itertools.pairwise(played) if a == scoring[-1]]
    assert len(set(after)) == len(after) >= 3 and all(after), "training lacks new seeds"

    assert resume(run, {"stop.env_steps": 600}, inline=True).final_eval_return == 5
    request = PlayRequest(run, episodes=4, seed=0, epsilon=0)
    assert evaluate_run(request)["returns"] == [5] * 4
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    assert collect_dataset(request, None)["steps"] == 20

    (tmp_path / "0.lock").touch()  # as a live actor's, while its coordinator starts again
    assert coordinate(run / "config.yaml", {"cluster.coordinator": f"ipc://{run}/c"}, run)


def test_an_endless_episode_is_truncated_for_a_score_that_stops_the_run(tmp_path):
    settings = {"evaluation.max_steps": 10, "evaluation.confirmation_episodes": 2}
    settings |= {"stop": {"eval_return": 10, "env_steps": 5000}}
    summary = train(
        simulator(tmp_path, length=0), SINGLE | settings, run_dir=tmp_path / "run", inline=True
    )
    assert summary.stop_reason == "eval_return" and summary.eval_return == 10


@pytest.mark.slow
def test_one_copy_serves_a_run_of_processes_whose_actor_is_killed(commands):
    config = commands.config(simulator(commands.folder, lock="others"))
    arguments = ["env.single_copy=true", "stop=null", "--run-dir=run"]
    process = commands.fork("train", config, *arguments)
    until(lambda: any(row["eval_return"] == 5 for row in commands.metrics("evaluation")))
    os.kill(commands.pids()["actor", 0], signal.SIGKILL)
    until(lambda: len(events(commands.folder, "open")) == 3)
    scores = len(commands.metrics("evaluation"))
    until(lambda: len(commands.metrics("evaluation")) > scores)
    process.terminate()
    assert process.wait(100) == 130 and ("evaluator", 0) not in commands.pids()

    steps = commands.read("summary.json")["env_steps"] + 100
    summary = resume(commands.run_dir, {"stop.env_steps": steps})
    assert (summary.env_steps, summary.final_eval_return) == (steps, 5)
    # The actor scored the last weights: the coordinator opened no copy after it.
    assert events(commands.folder, "open")[-1][2] == commands.pids()["actor", 0]


def test_every_live_copy_has_an_index_of_its_own(tmp_path):
    run, settings = (
        tmp_path / "run",
        {"actors.count": 2, "actors.workers": 1, "stop.env_steps": 100},
    )
    train(simulator(tmp_path), INDEXED | settings, run_dir=run, inline=True)
    ports = [port for _, port, _ in events(tmp_path, "open")]
    assert sorted(ports) == [9000, *range(9002, 9008)]
    for port in ports[1:]:  # as if the run were still going
        (tmp_path / f"{port}.lock").touch()
    assert evaluate_run(PlayRequest(run, episodes=9, seed=0, epsilon=0))["episodes"] == 9


def test_a_successor_avoids_the_indices_of_a_process_that_may_be_alive(tmp_path, transport):
    run = Run(tmp_path, transport, roles=(), actors__count=2, actors__envs=3, evaluation__envs=2)
    config, taken = run.plan.config, [0, 1]
    for role in ["actor", "actor", "evaluator"] * 3:
        member = Membership(transport, "inproc://c", role, 60)
        welcome = member.register(dump_config(config), None, lambda: False)
        first = first_index(config, role, welcome.index, welcome.generation)
        taken += range(first, first + (3 if role == "actor" else 2))
        run.now += 60 * (role == "evaluator")  # all fall silent
    assert sorted(taken) == list(range(26))


@pytest.mark.parametrize(
    ("kwargs", "place"),
    [
        ({"lock": "file"}, "the same"),
        ({"lock": "own", "late": True}, "the same"),
        ({"lock": "wait"}, "the same"),
        ({"lock": "others"}, "another"),
    ],
    ids=str,
)
def test_check_finds_the_need_and_names_the_settings(tmp_path, monkeypatch, kwargs, place):
    monkeypatch.setattr(
        "qtroupe.tools.check._SLOWER_SECONDS", 0.3 if "wait" in kwargs.values() else 60
    )
    advice = rf"(?s)second copy .* in {place} process.*env\.single_copy=true.*env\.index_kwarg"
    with pytest.raises(ConfigError, match=advice):
        check(simulator(tmp_path, **kwargs), ())


def test_check_names_a_close_that_releases_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("known_simulators.Simulator.close", lambda _: None)
    with pytest.raises(ConfigError, match=r"close\(\) must release"):
        check(simulator(tmp_path), SINGLE)


@pytest.mark.parametrize("settings", [SINGLE, INDEXED], ids=str)
def test_check_passes_with_either_setting(tmp_path, monkeypatch, settings):
    monkeypatch.setattr("qtroupe.tools.check._STEPS", 50)
    assert check(simulator(tmp_path), settings)["episodes"]


def test_a_run_without_the_setting_names_it_and_leaves_no_lock(tmp_path):
    with pytest.raises(RunError, match=r"(?s)FileExistsError.*env\.single_copy=true"):
        train(simulator(tmp_path), run_dir=tmp_path / "run", inline=True)
    assert not list(tmp_path.glob("*.lock"))


def test_settings_that_cannot_go_with_one_copy_or_an_index_are_refused():
    config = load_config("cartpole", SINGLE)
    assert (config.actors.envs, config.evaluation.envs, config.processes["evaluator"]) == (1, 1, 0)
    with pytest.raises(ConfigError, match=r"env\.single_copy: also needs actors\.count=1"):
        load_config("cartpole", SINGLE | {"actors.count": 2})
    with pytest.raises(ConfigError, match=r"env\.kwargs\.port: should be a whole number"):
        load_config("cartpole", INDEXED | {"env.kwargs.port": "http"})
