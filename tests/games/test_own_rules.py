"""A user's game has the hooks that Hanabi has."""

import subprocess
import sys

import numpy as np
import pytest

from qtroupe.agents.policy.file import read_policy
from qtroupe.configs.loading import load_config
from qtroupe.core.teams import OWN_CARDS
from qtroupe.envs.opening import open_envs, probe_env
from qtroupe.launch import ConfigError, RunError, resume, train
from qtroupe.tools.evaluation import PlayRequest, evaluate_run

GAME = {
    "env": {"library": "pettingzoo", "id": "ruled_games:Naming", "kwargs": {"colours": 4}},
    "team": {"other_play": True, "auxiliary_weight": 1},
}


def games_of(settings=(), scoring=False):
    config = load_config(GAME, settings)
    return open_envs(config.env, probe_env(config.env, 0, config.team), 16, scoring)


def test_players_get_their_own_colours_and_labels():
    mixed = games_of()
    seen, true = mixed.reset(0), games_of(scoring=True).reset(0)
    shown, dealt = (step.observation["observation"].argmax(-1) for step in (seen, true))
    assert (shown != dealt).any()
    assert np.array_equal(seen.observation[OWN_CARDS][..., 0], dealt[:, ::-1])
    assert (mixed.step(seen.envs, shown).reward == 2).all()


def test_a_run_trains_the_guess_resumes_and_reports_the_outcomes(tmp_path):
    brief = {"actors.envs": 4, "replay.warmup": 50, "learner.batch_size": 16}
    brief |= {"evaluation.episodes": 2, "agent.network.hidden": [8], "stop.env_steps": 100}
    train(GAME, brief, run_dir=tmp_path / "run", inline=True, quiet=True)
    before = read_policy(tmp_path / "run/last.safetensors").arrays["guess.weight"]
    resume(tmp_path / "run", {"stop.env_steps": 200}, inline=True, quiet=True)
    after = read_policy(tmp_path / "run/last.safetensors").arrays["guess.weight"]
    assert after.shape == (4, 8) and (after != before).any()
    report = evaluate_run(PlayRequest(tmp_path / "run", 20, 0, 0))
    assert report["both_share"] == pytest.approx(np.mean(np.equal(report["returns"], 2)))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"env.kwargs.fault": "labels"}, r"labels should be \(16, 2, 1\) from 0 to 4"),
        ({"env.kwargs.fault": "symmetries"}, "should be two permutations"),
        ({"env.kwargs.colours": 128, "team.other_play": False}, "from 1 to 127 kinds"),
        ({"team.card_beliefs": True}, "team.card_beliefs: needs cards that it knows how to count"),
    ],
)
def test_a_mistake_in_the_rules_is_named(settings, reason):
    with pytest.raises((ConfigError, RunError), match=reason):
        games_of(settings).reset(0)


def test_the_rules_need_no_torch():
    script = "import sys, qtroupe.games; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-Pc", script], text=True) == "False\n"
