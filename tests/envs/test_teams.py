"""Teams as users meet them: refusals, known values, policies, the commands and the presets."""

import itertools
import json
from unittest import mock

import numpy as np
import pyspiel
import pytest
from known_games import Matrix
from support.rig import OBSERVATION, Rig, ScriptedPolicy, plan_of

from qtroupe.actors import EpsilonGreedy, InferenceServer
from qtroupe.agents import load_policy
from qtroupe.agents.algorithms.epsilon_greedy import EzGreedy, epsilon_schedule
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.configs.loading import load_config
from qtroupe.core.leaves import MASK
from qtroupe.envs.opening import open_envs
from qtroupe.evaluation.contestants import enter_agent
from qtroupe.evaluation.lineups import play_match
from qtroupe.evaluation.rounds import finish
from qtroupe.evaluation.scoring import Dealer
from qtroupe.launch import ConfigError, RunError, resume, train
from qtroupe.tools.crossplay import crossplay
from qtroupe.tools.entrants import Entrants
from qtroupe.tools.evaluation import PlayRequest, evaluate_run

pytestmark = pytest.mark.usefixtures("forked_workers")

BRIEF = {
    "actors": {"count": 1, "envs": 8},
    "replay": {"warmup": 100, "capacity": 5000, "ratio": 2},
    "learner.batch_size": 16,
    "agent.network": {"hidden": [16], "lstm": 8},
    "evaluation": {"episodes": 4, "every": 10**9},
    "stop": {"env_steps": 600, "eval_return": None},
}


def game(library, name, kwargs=None, **team):
    return {"env": {"library": library, "id": name, "kwargs": kwargs or {}}, "team": team}


def planned(tree, overrides=()):
    return plan_of(load_config(tree, overrides))


@pytest.mark.parametrize(
    ("tree", "reason"),
    [
        (game("openspiel", "tic_tac_toe", method="vdn"), "team.method: .* is competitive"),
        (game("pettingzoo", "known_games:Unseeded", sad=True), "does not repeat a game"),
        (game("pettingzoo", "known_games:simultaneous_turns", sad=True), "move at once"),
        (game("openspiel", "hanabi", {"random_start_player": True}), "cannot be seeded"),
        (game("pettingzoo", "known_games:SpellTogether", method="vdn"), "rewards differ"),
        (game("pettingzoo", "known_games:SpellTogether", sad=True), "team.sad: .* move at once"),
        (game("openspiel", "coop_box_pushing", sad=True), "team.sad: .* move at once"),
        (game("openspiel", "trade_comm", sad=True), "look the same to a partner"),
        (game("pettingzoo", "known_games:SpellInTurn", {"loud": False}, sad=True), "look the same"),
        (game("openspiel", "tiny_hanabi", other_play=True), "team.other_play: needs symmetries"),
        (game("openspiel", "tiny_hanabi", auxiliary_weight=1), "team.auxiliary_weight: needs"),
        (game("gymnasium", "CartPole-v1", sad=True), "team.sad: needs a game for several"),
        (game("pettingzoo", "known_games:Matrix", {"alike": False}), "share one network"),
        (game("openspiel", "hanabbi"), "no game hanabbi. Did you mean hanabi"),
        (game("openspiel", "hanabi", {"players": 6}), "players: should be from 2 to 5"),
        (game("openspiel", "hanabi", {"colours": 2}), "env.kwargs do not suit hanabi"),
        (game("pettingzoo", "mpe/simple_spraed-v4"), "Did you mean mpe/simple_spread-v4"),
        (game("pettingzoo", "mpe/simple_spread-v4", {"size": 3}), "env.kwargs do not suit"),
        (game("gymnasium", "hanabi"), "needs env.library"),
    ],
)
def test_a_game_that_does_not_suit_is_refused_with_the_reason(tree, reason):
    with pytest.raises(ConfigError, match=reason):
        planned(tree)


@pytest.mark.parametrize(
    "tree",
    [
        game("openspiel", "tic_tac_toe"),
        game("pettingzoo", "known_games:Matrix", {"rival": 0}),
        game("pettingzoo", "known_games:Matrix", {"rival": 7, "alike": False}),
    ],
)
def test_a_competitive_game_gets_sides(tree):
    assert planned(tree).spec.sides.of_seat == (0, 1)


def test_rewards_that_come_to_differ_end_a_vdn_run():
    plan = planned(game("pettingzoo", "known_games:SpellTogether", {"shared": True}, method="vdn"))
    envs = open_envs(plan.config.env, plan.spec, 1)
    step = envs.reset(0)
    envs._games._envs[0].env.shared = False
    with pytest.raises(RunError, match="rewards differ"):
        envs.step(step.envs, step.observation[MASK].argmax(-1))


@pytest.mark.parametrize("name", ["coop_box_pushing", "tiny_bridge_2p", "trade_comm", "catch"])
def test_openspiel_players_get_their_own_view_moves_and_rewards(name):
    plan = planned(game("openspiel", name))
    envs, rng = open_envs(plan.config.env, plan.spec, 1), np.random.default_rng(0)
    step, total, ends = envs.reset(0), 0, 0
    for _ in range(220):
        state, masks = envs._games._envs[0].state, step.observation[MASK][0]
        total = 0 if step.first[0] else total + step.score[0]
        assert total == pytest.approx(np.mean(state.returns()))
        for player, mask in enumerate(masks):
            assert step.observation[OBSERVATION][0, player].tolist() == state.observation_tensor(
                player
            )
            passing = [] if state.is_terminal() else [len(mask) - 1]
            assert np.flatnonzero(mask).tolist() == (state.legal_actions(player) or passing)
        ends += step.last[0]
        step = envs.step(step.envs, (masks * (1 + rng.random(masks.shape))).argmax(-1)[None])
    assert ends >= 2


@pytest.mark.parametrize("redraw", [True, False])
def test_each_player_draws_a_rung_for_each_episode(transport, monkeypatch, redraw):
    actors = {"envs": 3, "redraw_epsilon": redraw, "epsilon_decay_updates": 0}
    plan = planned("tiny-hanabi", {"actors": actors, "replay.ratio": None})
    weights = PolicyRunner(plan.agent).export()
    actor, drawn = Rig(plan, transport, arrays=weights).actor(PolicyRunner), set()
    before, current = np.zeros((3, 2)), EzGreedy._current_epsilons

    def spy(self, context):
        epsilons = current(self, context)
        assert (epsilons == before)[~context.first].all()
        before[:] = epsilons
        drawn.add(tuple(before[0]))
        return epsilons

    monkeypatch.setattr(EzGreedy, "_current_epsilons", spy)
    while actor.counters()["episodes"] < 300:
        actor.step(0)
    rungs = epsilon_schedule(plan.config.actors)
    assert drawn == (set(itertools.product(rungs, rungs)) if redraw else {(0.5, 0.5)})


@pytest.mark.parametrize("method", [pytest.param("independent", marks=pytest.mark.long), "vdn"])
@pytest.mark.slow
def test_a_team_with_unlike_seats_learns_the_known_values(tmp_path, method):
    settings = {
        "agent": {"gamma": 0.5, "n_step": 1, "loss": "squared", "network": {"hidden": [32]}},
        "actors": {"epsilon": 1},
        "replay": {"ratio": 4, "warmup": 200, "alpha": 0},
        "learner": {"batch_size": 64, "target_every": 20, "lr": 0.01, "lr_decay_updates": 600},
        "evaluation": {"episodes": 2, "every": 10**9},
        "stop.env_steps": 10_000,
    }
    tree = game("pettingzoo", "known_games:Matrix", method=method)
    assert train(tree, settings, run_dir=tmp_path, inline=True).eval_return == 7
    policies, env, values = [load_policy(tmp_path) for _ in "ab"], Matrix(), []
    for seat, policy in enumerate(policies):
        policy.reset(seat)
    seen = env.reset()[0]
    for _ in range(2):
        left, right = (
            policy.step(own) for policy, own in zip(policies, seen.values(), strict=True)
        )
        values.append((left.q_values, right.q_values))
        seen = env.step({"left": left.action, "right": right.action})[0]
    (left_first, right_first), (left, right) = values
    if method == "vdn":  # only the sums are fixed
        assert np.add.outer(left, right) == pytest.approx(np.add.outer([1, 2], [3, 0, 5]), abs=0.2)
        assert np.add.outer(left_first, right_first) == pytest.approx(3.5, rel=0.05)
    else:  # beside a partner that plays at random
        assert left == pytest.approx(np.array([1, 2]) + 8 / 3, rel=0.05)
        assert right == pytest.approx(np.array([3, 0, 5]) + 1.5, abs=0.2)
        assert right_first == pytest.approx(3.25, rel=0.05)


SHARES_RUNS = pytest.mark.xdist_group("team runs")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Barely trained, so that they differ. The second has no SAD, seat or memory."""
    folder = tmp_path_factory.mktemp("runs")
    plain = {"algorithm": "apex", "team": {"sad": False, "show_seat": False}}
    for name, own in {"a": {"seed": 1}, "$b_{": plain, "c": {"seed": 3}}.items():
        train(
            "tiny-hanabi", BRIEF | {"algorithm": "r2d2"} | own, run_dir=folder / name, inline=True
        )
    return [folder / name for name in ("a", "$b_{", "c")]


def play_by_hand(policies, deal):
    state = pyspiel.load_game("tiny_hanabi").new_initial_state()
    for seat, (policy, card) in enumerate(zip(policies, deal, strict=True)):
        state.apply_action(card)
        policy.reset(seat)
    move = None
    while not state.is_terminal():
        mover = state.current_player()
        policies[1 - mover].watch(state.observation_tensor(1 - mover), 0, move)
        seen, mask = state.observation_tensor(mover), state.legal_actions_mask()
        move = policies[mover].step(seen, 0, mask, move).action
        state.apply_action(move)
    return state.returns()[0]


@SHARES_RUNS
@pytest.mark.slow
def test_crossplay_equals_pairs_of_policies_played_by_hand(runs, commands):
    result = commands.invoke("crossplay", *runs, "--episodes", 300, "--seed", 7, "--json")
    report, plan = json.loads(result.stdout), planned("tiny-hanabi")
    envs = open_envs(plan.config.env, plan.spec, 300)
    envs.reset(7)
    deals = [tuple(one.state.history()) for one in envs._games._envs]
    first, second = ([load_policy(run) for run in runs] for _ in range(2))
    for row, column in itertools.product(range(3), repeat=2):
        scores = {deal: play_by_hand([first[row], second[column]], deal) for deal in set(deals)}
        returns = np.array([scores[deal] for deal in deals])
        assert report["mean_return"][row][column] == pytest.approx(returns.mean())
        assert report["standard_error"][row][column] == pytest.approx(
            returns.std(ddof=1) / 300**0.5
        )
    means = np.array(report["mean_return"])
    assert (means != means.T).any()
    assert report["cross_play"] == pytest.approx((means.sum() - means.trace()) / 6)
    assert evaluate_run(PlayRequest(runs[0], 300, 7, 0))["mean_return"] == pytest.approx(
        means[0, 0]
    )
    matched = json.loads(
        commands.invoke("match", *runs, "--episodes=300", "--seed=7", "--json").stdout
    )
    assert matched["mean_return"] == report["mean_return"] and matched["elo"] is None
    assert (report["runs"], report["players"]) == (matched["players"], 2)
    assert (commands.folder / "crossplay.png").read_bytes().startswith(b"\x89PNG")


def test_crossplay_gives_each_policy_the_rewards_that_it_was_trained_on(tmp_path):
    tree, runs = game("pettingzoo", "known_games:SpellTogether") | {"algorithm": "r2d2"}, []
    for average in (True, False):
        settings = BRIEF | {"team.average_rewards": average}
        run_dir = train(tree, settings, run_dir=tmp_path / str(average), inline=True).run_dir
        runs.append(run_dir)
    given, call = {True: set(), False: set()}, PolicyRunner.forward

    def spy(self, rows, state, decides):
        given[self.agent.env.team.averages_rewards].update(np.ptp(rows["reward"], axis=1))
        return call(self, rows, state, decides)

    with mock.patch.object(PolicyRunner, "forward", spy):
        crossplay(Entrants(runs, 4))
    assert given == {True: {0}, False: {0, 2}}


def test_a_player_who_joins_late_needs_an_agent_without_memory(tmp_path):
    tree = game("pettingzoo", "known_games:Latecomer")
    assert train(tree, BRIEF, run_dir=tmp_path / "apex", inline=True).updates
    with pytest.raises(RunError, match=r"a player joined .* use algorithm=apex"):
        train(tree | {"algorithm": "r2d2"}, BRIEF, run_dir=tmp_path / "r2d2", inline=True)


def test_among_three_the_stranger_takes_each_seat_in_turn():
    kwargs = {"players": 3, "shared": True, "endings": [(1, True)]}
    plan = planned(game("pettingzoo", "known_games:SpellTogether", kwargs))

    class Fixed(ScriptedPolicy):
        def __init__(self, sign):
            super().__init__(plan.agent)
            self.sign = sign

        def q_values(self, rows):
            return np.broadcast_to(self.sign * np.arange(3.0), rows[MASK].shape)

    envs = open_envs(plan.config.env, plan.spec, 4)
    entries = [enter_agent(Fixed(sign), envs) for sign in (1, -1)]
    scores = finish(play_match(envs, (0, 0, 0), entries, range(6), (9, None)))
    # Seat s may not play (1 + s) % 3, so its highest actions are 2, 1, 2 and its lowest 0, 0, 1.
    assert scores.returns.tolist() == [0.25 * total - 1 for total in [3, 2, 2] * 2]
    assert scores.outcomes == {}  # the rules of an unknown game know none


@SHARES_RUNS
def test_mistakes_around_a_teams_run_are_named(runs, commands, tmp_path):
    other = train(
        "tiny-hanabi", BRIEF | {"env.max_episode_steps": 1}, run_dir=tmp_path / "other", inline=True
    )
    with pytest.raises(ConfigError, match=r"played .*max_episode_steps"):
        crossplay(Entrants([runs[0], other.run_dir], 5))
    for arguments, reason in [
        (["crossplay", runs[0]], "two runs or more"),
        (["crossplay", *runs, "--heat-map", "map.doc"], "--heat-map"),
        (["collect", runs[0]], "plays a game"),
    ]:
        result = commands.invoke(*arguments)
        assert result.returncode == 2 and reason in result.stderr
    policy = load_policy(runs[0])
    for single in (EpsilonGreedy, lambda one: InferenceServer(one, f"ipc://{tmp_path}/s")):
        with pytest.raises(ConfigError, match="plays a game"):
            single(policy)
    with pytest.raises(ValueError, match="seat should be from 0 to 1"):
        policy.reset(2)
    policy.reset(0)
    policy.watch([0] * 8)
    with pytest.raises(ValueError, match="last_move"):
        policy.step([0] * 8, 0)


def test_eval_gives_hanabis_perfect_and_lost_games(tmp_path):
    rules = {"players": 2, "colors": 1, "ranks": 2, "hand_size": 1, "max_life_tokens": 1}
    train(game("openspiel", "hanabi", rules), BRIEF, run_dir=tmp_path, inline=True)
    report = evaluate_run(PlayRequest(tmp_path, 200, 0, 1))
    plan = planned(tmp_path / "config.yaml")
    envs = open_envs(plan.config.env, plan.spec, 200, True)
    work = Dealer(envs, PlayRequest(tmp_path, epsilon=1).seat, 99, repeatable=False).score(200, 0)
    next(work)
    states = [one.state for one in envs._games._envs]  # before any later reset replaces them
    scores = finish(work)
    assert scores.outcomes.keys() == {"perfect", "lost"}
    assert scores.outcomes["lost"].tolist() == ["Life tokens: 0" in str(state) for state in states]
    assert scores.outcomes["perfect"].tolist() == [state.returns()[0] == 2 for state in states]
    assert report["perfect_share"] == report["returns"].count(2) / 200 > 0
    assert 0.2 < report["lost_share"] < report["returns"].count(0) / 200


@pytest.mark.parametrize(
    "preset",
    [
        pytest.param("hanabi-small", marks=pytest.mark.slow),
        *(
            pytest.param(one, marks=pytest.mark.long)
            for one in ("tiny-hanabi", "hanabi", "simple-spread")
        ),
    ],
)
def test_a_preset_resumes_with_the_pool_and_remote_inference(tmp_path, preset):
    first = train(preset, BRIEF, run_dir=tmp_path, inline=True)
    elsewhere = {"actors": {"workers": 2, "inference": "remote"}, "stop.env_steps": 1500}
    second = resume(tmp_path, elsewhere)
    assert second.env_steps >= 1500 and second.updates > first.updates > 0
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    last = [row for row in rows if row["kind"] == "progress"][-1]
    assert last["restarts"] <= 4 and 1000 < last["stored_steps"] <= second.env_steps
    assert (tmp_path / "logs/inference-0.log").exists()


@pytest.mark.parametrize("preset", ["hanabi-small", "simple-spread"])
def test_the_pool_plays_the_same_games(preset):
    plan = planned(preset)
    steps = []
    for workers in (0, 2):
        envs = open_envs(plan.config.env, plan.spec, 3, workers=workers)
        step, own = envs.reset(3), []
        for _ in range(60):
            own.append(
                [one.tobytes() for one in (*step.observation.values(), step.reward, step.last)]
            )
            step = envs.step(step.envs, step.observation[MASK].cumsum(-1).argmax(-1))
        envs.close()
        steps.append(own)
    assert steps[0] == steps[1]
