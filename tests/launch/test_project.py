"""What a project needs of a run: its figures, its evaluation, its curriculum and its callback."""

import json
import os
import signal

import numpy as np
import pytest
from project_envs import RULES, ledger_figures
from support.commands import until
from support.small_runs import SMALL, lines, run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from qtroupe.agents import load_policy
from qtroupe.agents.policy.file import read_policy, write_policy
from qtroupe.agents.spec import AgentSpec
from qtroupe.configs.loading import config_for_playing, load_config
from qtroupe.core import seeds
from qtroupe.core.experience import Version, Weights
from qtroupe.core.figures import MAX_NAMES
from qtroupe.launch import ConfigError, resume, train
from qtroupe.protocol.messages import Score
from qtroupe.tools.evaluation import PlayRequest, evaluate_run
from qtroupe.tracking.results import Results
from qtroupe.tracking.run_folder import RunFolder
from qtroupe.tracking.stored_run import StoredRun


def mean_figures(numbers):
    episodes = [ledger_figures(number) for number in numbers]
    names = set().union(*episodes)
    return {name: np.mean([one[name] for one in episodes if name in one]) for name in names}


@pytest.mark.slow
def test_logged_figures_equal_the_reference_with_two_pooled_actors_and_a_restart(commands):
    log, told = commands.folder / "episodes", commands.folder / "told"
    settings = {
        "env": {
            "id": "project_envs:Ledger-v0",
            "kwargs": {"log": str(log)},
            "metrics": RULES,
            "wrappers": [{"id": "project_envs:Told", "kwargs": {"log": str(told)}}],
        },
        "evaluation.env": {"kwargs": {"log": None}, "wrappers": []},
        "actors": {"count": 2, "workers": 1},
        "stop.env_steps": None,
    }
    process = commands.fork("train", commands.config(SMALL | settings), "--run-dir", "run")
    commands.wait_for_updates()
    first = commands.pids()["actor", 0]
    os.kill(first, signal.SIGTERM)  # so that it reports all that it has finished
    until(lambda: commands.pids()["actor", 0] != first)

    def first_resets():
        events = map(json.loads, told.read_text().split("\n")[:-1])
        return {pid: steps for event, steps, pid in events if event == "reset"}

    until(lambda: len(first_resets()) == 4)  # of the probe, and of three pools
    assert [*first_resets().values()][:3] == [None, 0, 0] and [*first_resets().values()][3] > 0
    seen = len(commands.metrics("progress"))
    until(lambda: len(commands.metrics("progress")) > seen)
    process.terminate()
    assert process.wait() == 130

    progress, totals = commands.metrics("progress"), dict.fromkeys(RULES, 0)
    for before, row in zip([{"episodes": 0}, *progress], progress, strict=False):
        for name in totals if row["episodes"] > before["episodes"] else ():
            totals[name] += row[f"info/{name}"] * (row["episodes"] - before["episodes"])
    # A pool has one more step under way, whose episodes its actor never saw end.
    played = [ledger_figures(int(number)) for number in log.read_text().split()]
    unseen = len(played) - progress[-1]["episodes"]
    assert 0 <= unseen <= 3 * 4
    for name, total in totals.items():
        values = sorted(one[name] for one in played)
        low, high = sum(values[: len(values) - unseen]), sum(values[unseen:])
        assert low - 1e-6 <= total <= high + 1e-6

    start = seeds.evaluation_seed(0)
    expected = mean_figures(range(start, start + 6))
    for row in commands.metrics("evaluation"):
        assert {name: row[f"info/{name}"] for name in expected} == pytest.approx(expected)
    tags = EventAccumulator(str(commands.run_dir / "tensorboard")).Reload().Tags()["scalars"]
    assert {"progress/info/cost", "evaluation/info/cost"} <= set(tags)


def test_an_inline_runs_figures_are_exact_and_its_curriculum_goes_on_at_a_resume(tmp_path):
    log, told, folder = tmp_path / "episodes", tmp_path / "told", tmp_path / "run"
    settings = {"env.kwargs.log": str(log), "env.metrics": RULES, "actors.count": 2}
    settings["env.wrappers"] = [{"id": "project_envs:Told", "kwargs": {"log": str(told)}}]
    settings["evaluation.env"] = {"kwargs.log": str(tmp_path / "scored"), "wrappers": []}
    summary = run(folder, settings | {"checkpoint.policy_every": 200})
    progress, numbers = lines(folder, "progress"), list(map(int, log.read_text().split()))
    tried = seeds.evaluation_seed(0) - 1  # the seed of the random play before the run
    numbers = [number for number in numbers if number not in range(tried, tried + 12)]
    assert progress[-1]["episodes"] == len(numbers)
    counts = np.diff([0] + [row["episodes"] for row in progress])
    for name in (*RULES, "step"):
        logged = counts @ [row.get(f"info/{name}", 0) for row in progress] / len(numbers)
        assert logged == pytest.approx(mean_figures(numbers)[name], rel=1e-12)

    told.unlink()
    resume(folder, ["stop.env_steps=1000"], inline=True, quiet=True)
    events = [json.loads(line)[:2] for line in told.read_text().splitlines()][1:]  # past the probe
    steps = [steps for _, steps in events]
    assert steps[0] == summary.env_steps < steps[-1] and steps == sorted(steps)

    kept = sorted((folder / "policies").iterdir())
    assert [path.name for path in kept] == [
        f"step-{n:012}.safetensors" for n in range(200, 1001, 200)
    ]
    updates = [read_policy(path).updates for path in kept]
    assert updates == sorted(set(updates)) and load_policy(kept[0])
    assert evaluate_run(PlayRequest(kept[0], 2, 0, 0))["lengths"] == [2, 3]


def test_no_info_breaks_a_run(tmp_path):
    run(tmp_path, ["env.id=project_envs:Messy", "env.metrics.late=last", "stop.env_steps=150"])
    for kind in ("progress", "evaluation"):
        names = {name for row in lines(tmp_path, kind) for name in row if name.startswith("info/")}
        assert len(names) == MAX_NAMES and "info/late" in names


def test_a_wrapper_for_training_changes_no_score(tmp_path):
    fixed = ["learner.lr=0", "agent.network.normalize_inputs=false", "agent.network.output_scale=1"]
    shaped = [*fixed, "env.wrappers=[project_envs:Bonus]", "evaluation.env.wrappers=[]"]
    scores = []
    for name, overrides in {"plain": fixed, "shaped": shaped}.items():
        summary = run(folder := tmp_path / name, overrides)
        curve = {row["eval_return"] for row in lines(folder, "evaluation")}
        scores.append(
            (summary.eval_return, curve, evaluate_run(PlayRequest(folder, 4, 0, 0))["returns"])
        )
    assert scores[0] == scores[1] and lines(folder, "progress")[-1]["train_return"] > 200
    again = PlayRequest(folder, 4, 0, 0, overrides=["env.wrappers=[project_envs:Bonus]"])
    assert evaluate_run(again)["returns"] == [
        score + 100 * length for score, length in zip(scores[1][2], [2, 3, 4, 5], strict=True)
    ]


def test_evaluation_is_laid_over_the_environment_and_overrides_over_both():
    source = {
        "env": {"id": "a", "kwargs": {"x": 1, "y": 2}, "max_episode_steps": 9, "wrappers": ["m:w"]},
        "evaluation": {"env": {"kwargs": {"y": 3}, "wrappers": None}},
    }
    config = load_config(
        source, ["evaluation.env.kwargs.z=4", "evaluation.env.max_episode_steps=null"]
    )
    env = config.evaluation_env
    assert (env.kwargs, env.wrappers, env.max_episode_steps) == ({"x": 1, "y": 3, "z": 4}, (), None)
    assert config.env.kwargs == {"x": 1, "y": 2} and config.env.wrappers
    deep = [
        "env.kwargs.a={p: 1, q: 2}",
        "evaluation.env.kwargs.a.p=5",
        "evaluation.env.kwargs.x=null",
    ]
    assert load_config(source, deep).evaluation_env.kwargs == {"y": 3, "a": {"p": 5, "q": 2}}
    played = config_for_playing(config, ["env.kwargs.y=5", "env.kwargs.x=null"])
    assert played.env.kwargs == {"y": 5, "z": 4} and not played.env.wrappers


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            ["evaluation.env.id=CartPole-v1"],
            r"evaluation.env: .* float32\[4\], where .* float32\[1\]",
        ),
        (["evaluation.env.kwargs.size=1"], "evaluation.env: .*size"),
        (["evaluation.env.wrapers=[]"], "evaluation.env.wrapers: .*Did you mean wrappers"),
        (["evaluation.env.max_episode_steps=0"], "evaluation.env.max_episode_steps: should be"),
        (["evaluation.env.native=false", "env.single_copy=true"], "no second environment"),
        (["env.metrics.cost=total"], "env.metrics.cost: should be 'last', 'sum' or 'mean'"),
        (["stop.eval_metric=1"], "also needs evaluation.metric"),
        (
            ["learner={lr_schedule: cosine, lr_decay_updates: null}"],
            "also needs learner.lr_decay_updates",
        ),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(tmp_path, overrides, message):
    with pytest.raises(ConfigError, match=message):
        run(tmp_path / "run", overrides)
    assert not (tmp_path / "run").exists()


def test_a_figure_stops_the_run_and_a_resume_knows_that(tmp_path):
    settings = ["env.id=project_envs:Choose", "evaluation.metric=info/is_success"]
    settings += ["evaluation.lower_is_better=true", "stop.eval_metric=0", "stop.env_steps=9000"]
    summary = run(tmp_path, settings)
    assert (summary.stop_reason, summary.eval_metric, summary.eval_return) == ("eval_metric", 0, 1)
    assert resume(tmp_path, inline=True, quiet=True) == summary


def test_a_figure_that_only_some_episodes_give_stops_nothing(tmp_path, capsys):
    settings = ["env.id=project_envs:Choose", "evaluation.metric=lucky", "stop.eval_metric=0.9"]
    summary = train(SMALL, settings, run_dir=tmp_path, inline=True)
    assert (summary.stop_reason, summary.eval_metric) == ("env_steps", None)
    assert "some episodes had no lucky" in capsys.readouterr().out


def test_a_return_stops_a_run_for_good_whose_best_policy_has_less(tmp_path):
    rising = ["env.id=project_envs:Rising", "evaluation.metric=falling", "stop.eval_return=20"]
    summary = run(tmp_path, [*rising, "evaluation.envs=1", "stop.env_steps=9000"])
    assert summary.stop_reason == "eval_return"
    assert read_policy(tmp_path).chosen_by.mean_return < 20
    assert resume(tmp_path, inline=True, quiet=True) == summary
    alone, beside = (
        evaluate_run(PlayRequest(tmp_path, 3, 0, 0), name) for name in (None, "project_envs:always")
    )
    assert alone["returns"] == beside["returns"] == beside["baseline"]["returns"] == [1, 2, 3]


@pytest.mark.parametrize(("lower", "best"), [(False, 2), (True, 4)])
def test_a_figure_chooses_the_best_policy_over_all_starts(tmp_path, lower, best):
    run(tmp_path, {"stop.env_steps": 8, "evaluation": {"metric": "x", "lower_is_better": lower}})
    policy, folder = read_policy(tmp_path / "best.safetensors"), RunFolder(tmp_path)
    scores = [(9, {}), (1, {"x": 0.9}), (0, {"x": 0.9}), (5, {"x": 0.1}), (7, {"x": 0.5})]
    for updates, (mean_return, info) in enumerate(scores, 1):
        stored = StoredRun(folder)
        results = Results(stored, AgentSpec(stored.config.current, policy.agent.network))
        weights = Weights(Version("", updates), 0, policy.arrays)
        counts = {"episodes": 1, "cut": 0, "confirmed": False, "final": False, "incarnation": ""}
        results.add_score(
            Score(weights=weights, mean_return=mean_return, metric=info.get("x"), **counts), 0
        )
        results.close()
    assert read_policy(folder.best).updates == best


def test_a_callback_gets_each_evaluation_and_can_stop_or_raise(tmp_path):
    seen = []

    def second(line):
        seen.append(line)
        return np.True_ if len(seen) == 2 else "a logger's receipt"

    summary = run(tmp_path, {"stop.env_steps": 10**6}, on_evaluation=second)
    assert summary.stop_reason == "callback" and seen == lines(tmp_path, "evaluation")
    assert len(seen) == 3  # the final weights' too

    with pytest.raises(ZeroDivisionError):
        resume(tmp_path, inline=True, quiet=True, on_evaluation=lambda line: 1 / 0)
    saved = json.loads((tmp_path / "summary.json").read_text())
    assert saved["stop_reason"] == "callback" and saved["env_steps"] > summary.env_steps
    assert read_policy(tmp_path / "last.safetensors").updates == saved["updates"]


def test_a_copied_policy_is_scored_beside_a_function(commands):
    run(commands.run_dir, {"env.metrics": RULES})
    policy = read_policy(commands.run_dir / "best.safetensors")
    copy = commands.folder / "copy.safetensors"
    write_policy(copy, policy.agent, Weights(Version("", 1), 0, policy.arrays))
    with pytest.raises(ConfigError, match="--config"):
        evaluate_run(PlayRequest(copy, 2, 0, 0))
    with pytest.raises(ConfigError, match=r"do not fit .*copy.safetensors: it shows"):
        evaluate_run(PlayRequest(copy, 2, 0, 0, source="cartpole"))
    with pytest.raises(ConfigError, match=r"learner\.lr: a trained policy takes only"):
        evaluate_run(PlayRequest(commands.run_dir, 2, 0, 0, overrides=["learner.lr=1"]))

    options = ["--episodes=40", "--seed=3", "--baseline=project_envs:always", "--json"]
    config = commands.config(SMALL)
    result = commands.invoke("eval", copy, "env.metrics.cost=sum", "--config", config, *options)
    report = json.loads(result.stdout)
    assert report["info"]["cost"] == pytest.approx(mean_figures(range(3, 43))["cost"])
    rival = report["baseline"]
    assert (
        rival["returns"] == rival["lengths"] == report["lengths"]
        and rival["info"] == report["info"]
    )
    assert rival["lead"] == pytest.approx(report["mean_return"] - rival["mean_return"])
