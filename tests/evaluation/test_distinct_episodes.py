"""An evaluation is a fair sample of episodes, whatever the environment does with its seeds."""

import contextlib
import functools
import random

import numpy as np
import pytest
import scored_envs
from scored_envs import STEPS

from qtroupe.configs.loading import load_config
from qtroupe.envs.opening import open_envs, probe_env
from qtroupe.evaluation.rounds import finish
from qtroupe.evaluation.scoring import Dealer
from qtroupe.launch import train
from qtroupe.tools.baseline import Baseline
from qtroupe.tools.evaluation import PlayRequest, evaluate_run, format_evaluation, summarise


def play_idly(config, envs, spec, episodes, seed):
    seat = functools.partial(Baseline("scored_envs:idle").seat, spec)
    return finish(Dealer(envs, seat, config.evaluation.max_steps).score(episodes, seed))


def play(task, episodes=100, seed=0, copies=32, workers=0, **kwargs):
    config = load_config({"env": {"id": f"scored_envs:{task}", "kwargs": kwargs}})
    spec = probe_env(config.env, 0)
    with contextlib.closing(open_envs(config.env, spec, copies, True, workers)) as envs:
        STEPS.clear()
        return play_idly(config, envs, spec, episodes, seed)


def plain_loop(env, episodes=100, seed=0):
    """The returns of one copy, for tasks whose episodes have one step."""
    return [env.reset(seed=seed + index) and env.step(0)[1] for index in range(episodes)]


@pytest.mark.parametrize(
    ("task", "kwargs", "distinct"),
    [
        ("Days", {}, 100),
        ("Days", {"shown": False}, 100),
        ("Days", {"noise": 0.1}, 100),
        ("Days", {"resets_a_day": 5}, 20),
        ("Cursor", {}, 10),
        ("OwnGenerator", {"p": 0.1}, 2),
    ],
)
@pytest.mark.parametrize("copies", [1, 2, 32, 100])
def test_copies_that_mirror_one_another_give_the_episodes_of_a_plain_loop(
    task, kwargs, distinct, copies
):
    played = play(task, copies=copies, **kwargs)
    assert played.returns.tolist() == plain_loop(getattr(scored_envs, task)(**kwargs))
    assert summarise(played)["distinct_episodes"] == distinct


@pytest.mark.parametrize("copies", [1, 2, 32, 100])
def test_luck_does_not_hide_that_they_mirror_one_another(copies):
    # Finding that out may pass over one day.
    assert play("SlippingDays", copies=copies).mean_return == pytest.approx(49.5, abs=0.1)


@pytest.mark.parametrize("shown", [True, False])
def test_they_do_so_in_a_pool_whose_state_is_out_of_sight(shown):
    assert play("Days", copies=4, workers=1, shown=shown).mean_return == 49.5


@pytest.mark.parametrize("task", ["Task", "FixedSeed"])
@pytest.mark.parametrize("copies", [1, 32])
def test_an_episode_that_is_bound_to_repeat_is_not_played_again(task, copies):
    played = play(task, 1000, copies=copies, length=3)
    assert len(STEPS) <= 3 * 35 and len(played.returns) == 1000
    assert (played.distinct, played.standard_error()) == (1, 0)


def test_long_episodes_need_few_repeats():
    assert play("Task", length=5000).mean_return == 5000 and len(STEPS) == 3 * 5000


def test_a_state_that_changes_to_no_effect_is_played_in_full():
    assert play("Counting", 40, length=3).distinct == 1 and len(STEPS) == 40 * 3


def test_a_round_that_recurs_is_not_played_again_and_adds_no_certainty():
    played = play("FixedSeed", 320, shared=True)
    assert len(STEPS) == (2 * 32 + 2) * 3 and played.distinct == 32
    assert played.standard_error() == pytest.approx(played.returns[:32].std(ddof=1) / 32**0.5)


def test_a_cycle_counts_once_for_the_standard_error_but_equal_draws_count_each():
    assert play("Days", days=10).standard_error() == pytest.approx(np.std(range(10)) / 3)
    coin = play("OwnGenerator", p=0.5)
    assert coin.standard_error() == pytest.approx(coin.returns.std(ddof=1) / 10)
    assert play("ZeroMean", 1).standard_error() is None


@pytest.mark.parametrize("source", ["seeded", "own", "start", "global", "module"])
@pytest.mark.parametrize("copies", [1, 32])
def test_rare_luck_keeps_its_weight_although_the_first_episodes_are_equal(source, copies):
    def rewind():
        random.seed(seed)
        scored_envs.MODULE_RNG.bit_generator.state = np.random.PCG64(seed).state

    for seed in range(0, 10**5, 1000):  # until the first 70 are all unlucky
        rewind()
        expected = plain_loop(scored_envs.Rare(source), 300, seed)
        if any(expected) and not any(expected[:70]):
            break
    config = load_config({"env": {"id": "scored_envs:Rare", "kwargs": {"source": source}}})
    spec = probe_env(config.env, 0)
    envs = open_envs(config.env, spec, copies)
    rewind()
    played = play_idly(config, envs, spec, 300, seed)
    assert not any(expected[:70]) and played.returns.sum() == pytest.approx(sum(expected), abs=50)
    assert played.returns.any() and played.standard_error() > 0
    if source not in ("global", "module"):  # whose draws a test of the copies may shift
        assert played.returns.tolist() == expected


def test_eval_and_the_run_count_distinct_episodes_and_say_when_few_are(tmp_path, capsys):
    config = {
        "env": {"id": "scored_envs:Days"},
        "agent": {"network": {"hidden": [8]}},
        "evaluation": {"episodes": 100},
        "stop": {"env_steps": 64},
    }
    summary = train(config, run_dir=tmp_path / "days", inline=True)
    assert (summary.eval_return, summary.final_eval_return) == (49.5, 49.5)
    for epsilon in (0, 0.5):
        report = evaluate_run(PlayRequest(tmp_path / "days", 100, 0, epsilon), "scored_envs:idle")
        assert (report["mean_return"], report["distinct_episodes"]) == (49.5, 100)
        assert report["baseline"]["lead"] == 0
    said = format_evaluation(report) + capsys.readouterr().out
    assert (
        "distinct" not in said and said.count("whatever the seed, so it played 100 in order") == 2
    )

    train(config, ["env.kwargs.days=4"], run_dir=tmp_path / "few", inline=True)
    few = "only 4 of the 100 episodes are distinct"
    assert few in capsys.readouterr().out
    assert few in format_evaluation(evaluate_run(PlayRequest(tmp_path / "few", 100, 0, 0)))


@pytest.mark.parametrize(("lead", "text"), [(-7890.2, "trails by 7,890"), (0.25, "leads by 0.25")])
def test_eval_says_in_plain_numbers_who_is_ahead(lead, text):
    side = {"standard_error": 0.0, "std_return": 0.0, "info": {}, "distinct_episodes": 9}
    rival = side | {"function": "f", "mean_return": -12345.6, "lead_standard_error": 1234.0}
    report = side | {
        "mean_return": -2e4,
        "episodes": 9,
        "in_order": False,
        "baseline": rival | {"lead": lead},
    }
    said = format_evaluation(report)
    assert f"{text} ± 1,234" in said and "-12,346" in said and "e+" not in said
