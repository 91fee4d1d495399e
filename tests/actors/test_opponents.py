"""Whom an agent meets in training: their shares, their names, and their files."""

import os
import shutil
import signal
import sys
from collections import Counter

import numpy as np
import pytest
from support.commands import free_address, status, until
from support.opponents import (
    AGENT,
    FILE,
    FUNCTION,
    POOL,
    game_plan,
    lineups,
    met,
    one_move,
    save_rival,
)
from support.policies import save
from support.small_runs import lines
from typer.testing import CliRunner

from qtroupe.cli.main import app
from qtroupe.launch import ConfigError, resume, train
from qtroupe.launch.preflight.memory import process_bytes
from qtroupe.protocol.messages import NewWeights, Rivals
from qtroupe.protocol.sockets import Server

RIVAL = "rival.safetensors"


def against(pool=0, **shares):
    names = {"file": RIVAL, "function": "secret_games:three"}
    opponents = [{"player": names.get(name, name), "share": one} for name, one in shares.items()]
    return {"self_play.pool_share": pool, "self_play.opponents": opponents}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """The working directory, with a rival's policy file."""
    monkeypatch.chdir(tmp_path)
    save_rival(tmp_path / RIVAL)
    return tmp_path


def run(folder, settings, name="run"):
    return train(one_move(folder), settings, run_dir=folder / name, inline=True, quiet=True)


def test_the_shares_are_as_set_and_the_learner_serves_no_pool(here, monkeypatch):
    replies, reply = [], Server.reply

    def spy(server, request, message):
        replies.append((request.peer, message))
        reply(server, request, message)

    monkeypatch.setattr(Server, "reply", spy)
    run(here, against(0.4, file=0.3, function=0.1) | {"stop.env_steps": 3000, "actors.count": 2})
    games = lineups(here)
    games = games[next(index for index, game in enumerate(games) if POOL in game) + 200 :]
    shares = {player: count / len(games) for player, count in met(games).items()}
    assert shares == pytest.approx({POOL: 0.4, FILE: 0.3, AGENT: 0.2, FUNCTION: 0.1}, abs=0.04)
    seats = Counter(game.index(AGENT) for game in games if game != (AGENT, AGENT))
    assert seats[0] == pytest.approx(seats[1], rel=0.15)

    sent = [(peer, one.weights.version) for peer, one in replies if isinstance(one, NewWeights)]
    assert len(sent) == len(set(sent)) and len({peer for peer, _ in sent}) == 2
    drawn = [one.members for _, one in replies if isinstance(one, Rivals) and one.members]
    assert len({members[0].weights.version.updates for members in drawn}) > 3


@pytest.mark.slow
def test_an_inline_run_with_a_pool_is_repeatable(tmp_path):
    settings = {
        "env": {"library": "pettingzoo", "id": "secret_games:Hunt", "sides": "auto"},
        "algorithm": {"id": "ppo", "kwargs": {"epochs": 1}},
        "agent": {"rollout_length": 8, "network.hidden": [8]},
        "actors.envs": 48,
        "evaluation": {"episodes": 4, "every": 400},
        "stop.env_steps": 1600,
    }
    results = []
    for name in "ab":
        folder = tmp_path / name
        train(settings, against(0.6, random=0.2), run_dir=folder, inline=True, quiet=True)
        scores = [row | {"seconds": 0} for row in lines(folder, "evaluation")]
        results.append((scores, (folder / "last.safetensors").read_bytes()))
    assert results[0] == results[1]
    assert len({row["info/rating"] for row in scores}) > 2


@pytest.mark.slow
def test_a_run_keeps_its_own_copy_of_an_opponents_file(here, monkeypatch):
    run(here, against(file=1) | {"stop.env_steps": 100, "evaluation.opponents": [RIVAL]})
    (elsewhere := here / "elsewhere").mkdir()
    (here / RIVAL).unlink()
    monkeypatch.chdir(elsewhere)
    save_rival(elsewhere / RIVAL, POOL)
    save_rival(elsewhere / "new.safetensors", FUNCTION)
    before = len(lineups(here))
    more = against(file=0.5, **{"new.safetensors": 0.5})
    resume(here / "run", more | {"stop.env_steps": 200}, inline=True, quiet=True)
    assert met(lineups(here)[before:]).keys() == {FILE, FUNCTION}

    monkeypatch.chdir(here)
    before = len(lineups(here))
    resume(here / "run", {"stop.env_steps": 300}, inline=True, quiet=True)
    assert met(lineups(here)[before:]).keys() == {FILE, FUNCTION}


@pytest.mark.slow
def test_an_earlier_run_of_the_users_own_class_can_be_an_opponent(tmp_path):
    run(tmp_path, {"stop.env_steps": 50}, "earlier")
    before = len(lineups(tmp_path))
    run(tmp_path, against(**{str(tmp_path / "earlier"): 1}) | {"stop.env_steps": 50})
    assert met(lineups(tmp_path)[before:]).keys() == {POOL}


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        (against(0.6, random=0.5), "add up to 1.1"),
        (against(random=-0.1), "self_play.opponents.*share"),
        (against(**{"mcts:0": 1}), "should be mcts:N"),
        (against(randon=1), "self_play.opponents: randon: there is no policy"),
        (against(**{"secret_games:four": 1}), "self_play.opponents: secret_games:four"),
        ({"evaluation.opponents": ["other"]}, "evaluation.opponents: other.*does not fit"),
        ({"evaluation.opponents": ["."]}, "evaluation.opponents: .: .* is no run folder"),
        slow(against(**{"mcts:9": 1}), "self_play.opponents: mcts:9 .* OpenSpiel"),
        slow(against(**{"secret_games:tree": 1}), "no class or function tree.*three"),
        slow(against(function=1) | {"actors.workers": 1}, "actors.workers=0"),
        slow({"evaluation.opponents": ["moves"]}, "evaluation.opponents: moves.*damaged"),
        slow(against(0.5) | {"env.sides": [[0, 1]]}, "self_play: .* no opposed sides"),
        slow({"evaluation.opponents": ["mcts:1"], "env.sides": [[0, 1]]}, "no opposed sides"),
        slow({"actors.envs": 1}, "actors.envs: .* at least 2"),
    ],
)
def test_a_bad_opponent_is_refused_before_there_is_a_run(tmp_path, monkeypatch, settings, error):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "moves").write_text("no policy")
    if "other" in error:
        save(tmp_path / "other", game_plan("Higher"))
    with pytest.raises(ConfigError, match=f"(?s){error}"):
        run(tmp_path, settings | {"stop.env_steps": 50})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("key", ["self_play", pytest.param("evaluation", marks=pytest.mark.slow)])
def test_a_strangers_run_calls_no_opponent_unless_it_is_allowed(tmp_path, monkeypatch, key):
    (tmp_path / "their_rule.py").write_text("def rule(observation):\n    return 3\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "author"))
    named = {"self_play": against(**{"their_rule:rule": 1})}
    named["evaluation"] = {"evaluation.opponents": ["their_rule:rule"]}
    run(tmp_path, named[key] | {"stop.env_steps": 50})
    theirs = shutil.copytree(tmp_path / "run", tmp_path / "theirs")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "user"))
    del sys.modules["their_rule"]

    with pytest.raises(ConfigError, match="would run their_rule:rule"):
        resume(theirs, {"stop.env_steps": 100}, inline=True, quiet=True)
    scored = CliRunner().invoke(app, ["eval", str(theirs), "--episodes=2"])
    assert (scored.exit_code != 0) == (key == "evaluation")
    assert "their_rule" not in sys.modules
    resume(theirs, {"stop.env_steps": 100}, inline=True, quiet=True, allow="their_rule")
    assert sys.modules.pop("their_rule")


def test_a_remote_actor_has_room_for_torch_if_an_opponent_needs_it():
    plans = [game_plan("Higher", against(one) | {"actors.inference": "remote"}) for one in (0, 0.2)]
    without, with_pool = (process_bytes(plan)["actor"] for plan in plans)
    assert with_pool - without > 100 * 2**20


@pytest.mark.slow
def test_the_pool_and_a_file_outlive_each_role_with_no_shared_disk(commands):
    folder, address = commands.folder, free_address()
    save_rival(folder / RIVAL)
    settings = one_move(folder) | against(0.4, file=0.3) | {"cluster.coordinator": address}
    settings |= {"self_play.pool_size": 4, "evaluation.opponents": [RIVAL]}
    config = commands.config(settings | {"checkpoint.every": 0.3})

    def start(role):
        return commands.fork(role, config, "--run-dir", "run" if role == "coordinator" else role)

    def members():
        return sorted(int(path.stem[7:]) for path in folder.glob("run/checkpoints/pool/update-*"))

    def goes_on():
        """Until the pool has a newer member, and all kinds of opponent have played since."""
        newest = max(members(), default=0)
        until(lambda: len(members()) == 4 and members()[-1] > newest, 30)
        before = len(lineups(folder))
        until(lambda: met(lineups(folder)[before:]).keys() == {POOL, AGENT, FILE}, 30)

    roles = {one: start(one) for one in ("coordinator", "replay", "learner", "actor", "evaluator")}
    goes_on()
    (folder / RIVAL).unlink()
    for role in ("actor", "evaluator"):
        roles[role].terminate()
        assert roles[role].wait(20) == 130
        roles[role] = start(role)
    goes_on()

    roles["coordinator"].kill()
    roles["coordinator"].wait()
    kept, roles["coordinator"] = members(), start("coordinator")
    goes_on()
    assert members()[0] <= kept[-1] and status(address)["phase"] == "running"
    roles["coordinator"].terminate()
    assert [role.wait(20) for role in roles.values()] == [130] * 5
    assert len(members()) == 4
    assert all("info/rating" in row for row in commands.metrics("evaluation"))


@pytest.mark.long
def test_killed_roles_return_to_the_pool_and_so_does_a_resumed_run(commands):
    folder = commands.folder
    config = commands.config(one_move(folder) | against(0.5) | {"checkpoint.every": 0.3})
    process = commands.fork("train", config, "--run-dir", "run")
    until(lambda: POOL in met(lineups(folder)) and list(folder.glob("run/*/learner/checkpoint-*")))
    old = commands.pids()
    for role in ("actor", "evaluator"):
        os.kill(old[role, 0], signal.SIGKILL)
    until(lambda: all(commands.pids()[role, 0] != old[role, 0] for role in ("actor", "evaluator")))
    games, scores = len(lineups(folder)), len(commands.metrics("evaluation"))
    until(lambda: POOL in met(lineups(folder)[games:]))
    until(lambda: commands.metrics("evaluation")[scores:] and commands.metrics("progress"))
    process.kill()
    until(lambda: not commands.survivors(), 20)

    games = len(lineups(folder))
    rare = {"evaluation.every": 10**9, "stop.env_steps": 2 * games + 1000}
    resume(commands.run_dir, rare, inline=True, quiet=True)
    assert np.mean([POOL in game for game in lineups(folder)[games:]]) == pytest.approx(
        0.5, abs=0.1
    )
