"""Scores in a game with sides: results against fixed players, and ratings against the pool."""

import contextlib
import time

import numpy as np
import pytest
from support.opponents import game_plan, one_move, with_logits
from support.rig import plan_of
from support.small_runs import lines

from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.configs.loading import load_config
from qtroupe.coordinator.coordinator import Coordinator
from qtroupe.core.experience import Version, Weights
from qtroupe.envs.opening import open_envs
from qtroupe.evaluation.referee import Referee
from qtroupe.evaluation.role import make_scorer, scored_at_once
from qtroupe.evaluation.rounds import finish
from qtroupe.launch import train
from qtroupe.protocol.messages import Assignment, Rivals
from qtroupe.protocol.sockets import Client, Server
from qtroupe.tracking.results import Results
from qtroupe.tracking.run_folder import RunFolder
from qtroupe.tracking.stored_run import StoredRun


@pytest.fixture
def open_run(tmp_path, transport, address):
    with contextlib.ExitStack() as cleanup:
        yield lambda **settings: Run(tmp_path, transport, address, cleanup, settings)


class Run:
    """An evaluator's scorer for `Higher`, and the results of a coordinator that may be away."""

    def __init__(self, path, transport, address, cleanup, settings):
        settings = {key.replace("__", "."): value for key, value in settings.items()}
        self.plan = plan = game_plan("Higher", {"evaluation.metric": "rating"} | settings)
        (folder := RunFolder(path)).create(plan.config, plan.spec)
        self.results = Results(StoredRun(folder), plan.agent)
        cleanup.callback(self.results.close)
        self._place, self._updates = (transport, address), 0
        envs = open_envs(*plan.evaluation, scored_at_once(plan), scoring=True)
        self.scorer = make_scorer(plan, envs, 0, Client(transport, address, "the coordinator"))

    def open_coordinator(self):
        server, plan = Server(*self._place), self.plan
        coordinator = Coordinator(plan.config, plan.facts, self.results, server, False)
        self._place[0].run_servers = lambda: coordinator.serve(0.01)
        return self

    def work(self, skill):
        """For weights that say 1 with this probability."""
        self._updates += 1
        arrays = with_logits(self.plan, np.log([1 - skill, skill]))
        weights = Weights(Version("a", self._updates), 0, arrays)
        return self.scorer.carry_out(Assignment(weights=weights), "")

    def score(self, skill):
        self.results.add_score(score := finish(self.work(skill)), 0)
        return score


def test_ratings_rise_and_fall_with_skill_and_choose_the_best(open_run):
    run, skills = (
        open_run(evaluation__episodes=400).open_coordinator(),
        [0.05, 0.5, 0.95, 0.7, 0.25],
    )
    scores = [run.score(skill) for skill in skills]
    ratings = [score.metric for score in scores]
    assert ratings[0] == 0 and np.argsort(ratings).tolist() == np.argsort(skills).tolist()
    assert ratings[1] == pytest.approx(400 * np.log10(0.725 / 0.275), abs=40)
    assert run.results.best.weights.version.updates == 3
    for skill, score in zip(skills, scores, strict=True):  # against random play
        assert score.mean_return == pytest.approx(skill - 0.5, abs=0.1)
        assert score.info["won"] - score.info["lost"] == pytest.approx(score.mean_return)


def scores_of_kuhn_poker(settings):
    env = {"env.library": "openspiel", "env.id": "kuhn_poker", "evaluation.episodes": 8}
    plan = plan_of(load_config({"algorithm": "ppo"} | env, settings))
    runner, limits = PolicyRunner(plan.agent), (100, None)
    with contextlib.closing(open_envs(plan.config.evaluation_env, plan.spec, 8, True)) as tables:
        referee = Referee(plan.config, tables, runner, 0, limits, Rivals(members=[]))
        return plan.config.evaluation.metric, finish(referee.score(8, 0))


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({}, "nash_conv"),
        ({"env.frame_stack": 2}, "rating"),
        ({"algorithm": "recurrent_ppo"}, "rating"),
        ({"evaluation.env.max_episode_steps": 2}, "rating"),  # which NashConv would not know of
    ],
)
def test_the_default_metric_is_the_one_that_is_measured(settings, wanted):
    metric, scores = scores_of_kuhn_poker(settings)
    assert {"nash_conv", "rating"} & scores.info.keys() == {metric} == {wanted}


@pytest.mark.long
def test_ratings_do_not_drift_while_the_skill_stays(open_run):
    """Neither by the luck of one set of seeds, nor by that of the best rated members."""
    run = open_run(evaluation__episodes=48, env__kwargs={"luck": True}).open_coordinator()
    ratings = np.array([run.score(0.5).metric for _ in range(150)])
    assert abs(ratings[-30:].mean()) < 200
    assert np.diff(ratings).std() > 30  # a score's own noise is 50


def test_a_rating_waits_for_an_absent_coordinator_only_in_short_steps(open_run):
    run = open_run(evaluation__episodes=4)
    work, began = run.work(0.5), time.monotonic()
    assert [next(work) for _ in range(4)][-2:] == [0, 0] and time.monotonic() - began < 2
    run.open_coordinator()
    assert finish(work).metric == 0


@pytest.mark.slow
def test_the_last_weights_are_rated_even_if_the_evaluator_is_gone(tmp_path, monkeypatch):
    monkeypatch.setattr(Coordinator, "_end_when_scored", end_unscored)
    monkeypatch.setattr("qtroupe.evaluation.evaluator.Evaluator.step", lambda *_: None)
    settings = {"stop.env_steps": 300, "evaluation.schedule": "budget"}
    train(one_move(tmp_path), settings, run_dir=tmp_path / "run", inline=True, quiet=True)
    assert [row["info/rating"] for row in lines(tmp_path / "run", "evaluation")] == [0]


def end_unscored(coordinator):
    if coordinator.results.final_weights:
        coordinator._enter("ended")
