"""Sets and picks in games, vectors and pools, played by a rule that sees only the agent's form."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
from set_games import CUE, OFFERS, STEPS, Shop, settings

from qtroupe.agents.policy.acting import ActorState
from qtroupe.agents.spec import AgentSpec, choose_network
from qtroupe.configs.agent import TeamConfig
from qtroupe.configs.env import EnvConfig
from qtroupe.configs.schema import Config
from qtroupe.core.errors import ConfigError
from qtroupe.core.experience import PolicyStep
from qtroupe.core.fitting import misfit
from qtroupe.core.leaves import MASK
from qtroupe.core.seats import SeatActions, own_leaves
from qtroupe.core.sets import resized
from qtroupe.core.teams import AWAY
from qtroupe.envs import EnvPool, stagger
from qtroupe.envs.native import NativeEnvs
from qtroupe.envs.opening import open_envs, probe_env
from qtroupe.evaluation.contestants import enter, enter_agent
from qtroupe.evaluation.lineups import play_match
from qtroupe.evaluation.rounds import finish

pytestmark = pytest.mark.usefixtures("forked_workers", "brief_probes")
PRESENT, WAIT = "present['offers']", 0
FORMS = pytest.mark.parametrize(
    ("form", "mask"), [("table", None), ("table", "observation"), ("sequence", "info")]
)


def config_of(name, form="table", **kwargs):
    return EnvConfig(**settings(name, form, **kwargs)["env"])


def best_pick(inputs):
    """Each player's best legal offer, or else its first legal action."""
    mask, worths = inputs.rows[MASK], inputs.rows[OFFERS][..., 0]
    worths = np.pad(worths, [(0, 0), (0, 0), (mask.shape[-1] - worths.shape[-1], 0)])
    return PolicyStep(np.where(mask, worths, -1).argmax(-1), None, {}, {}, {}, {})


def by_rule(envs, spec, steps=40):
    """Each step of play by `best_pick`, with the agent's rows."""
    state, step = ActorState(spec, None, None, envs.count), envs.reset(0)
    for _ in range(steps):
        inputs = state.observe(step.envs, step.first, step.observation, step.reward)
        yield step, inputs.rows
        step = envs.step(step.envs, inputs.for_env(best_pick(inputs).action))


def played(config, count=4, team=None, **options):
    spec = probe_env(config, 0, team or TeamConfig())
    with contextlib.closing(open_envs(config, spec, count, **options)) as envs:
        return spec, list(by_rule(envs, spec))


def returns_of(steps):
    """Those of each ended episode, by player."""
    totals, ended = {}, []
    for step, _ in steps:
        for env, reward, last in zip(step.envs, step.reward, step.last, strict=True):
            totals[env] = totals.get(env, 0) + reward
            ended += [totals.pop(env).tolist()] if last else []
    assert ended
    return {*map(tuple, ended)}


@FORMS
@pytest.mark.parametrize("name", ["AtOnce", "InTurn"])
def test_each_players_pick_reaches_its_game(name, form, mask):
    spec, steps = played(config_of(name, form, mask=mask, pay="shared"))
    assert returns_of(steps) == {(2 * STEPS, 2 * STEPS)}
    assert spec.further_actions == 1 + (name == "InTurn") and not spec.sides
    # Or a deployed policy would ask for a mask that the game does not have.
    assert spec.team.forbids_actions == bool(mask)


def test_a_pass_is_one_more_further_action():
    _, steps = played(config_of("InTurn", pay="shared"), count=1)
    for time, (_, rows) in enumerate(steps[: 2 * STEPS]):
        mover, other = rows[MASK][0, time % 2], rows[MASK][0, 1 - time % 2]
        assert mover.tolist() == [True, False, False, *rows[PRESENT][0, time % 2]]
        assert np.flatnonzero(other).tolist() == [1]
    assert any(rows[PRESENT].any(-1).all() for _, rows in steps)  # one that passes sees its items


@FORMS
@pytest.mark.parametrize("name", ["AtOnce", "InTurn"])
def test_each_seats_pick_reaches_a_game_with_sides(name, form, mask):
    config = config_of(name, form, mask=mask).model_copy(update={"sides": ((0,), (1,))})
    spec, steps = played(config)
    assert returns_of(steps) == {(STEPS,)} and spec.further_actions == 1
    assert all(rows[MASK][..., WAIT].all() for _, rows in steps)


@pytest.mark.parametrize("name", ["AtOnce", "InTurn"])
@pytest.mark.parametrize("sides", [None, ((0,), (1,))])
def test_an_agent_of_a_small_game_takes_a_seat_in_a_larger_one(name, sides):
    configs = (config_of(name, room=room, pay="shared") for room in (3, 9))
    small, large = (one.model_copy(update={"sides": sides}) for one in configs)
    config = Config(env=small)
    agent = AgentSpec(config, choose_network(config, probe_env(small, 0), sequences=False))
    runner = SimpleNamespace(agent=agent, state_shape=None, step=best_pick)
    runner.value_estimate = lambda *_: None
    with contextlib.closing(open_envs(large, probe_env(large, 0), 4, scoring=True)) as envs:
        entries = [enter_agent(runner, envs)]
        entries += [enter("player", "set_games:best_offer", envs)] if sides else entries
        games = finish(play_match(envs, (0, 1) if sides else (0, 0), entries, range(8), (99, None)))
    assert games.returns.tolist() == [2 * STEPS] * 8


@pytest.mark.parametrize("leaves", ["terminated", "truncated"])
@pytest.mark.parametrize(("name", "form"), [("AtOnce", "table"), ("InTurn", "sequence")])
def test_a_player_who_has_left_has_no_items_and_no_action(name, form, leaves):
    config = config_of(name, form, leaves=leaves, pay="shared")
    _, steps = played(config, team=TeamConfig(method="vdn"))
    assert returns_of(steps) == {(STEPS + 2, STEPS + 2)}
    out = [(rows[PRESENT], ~rows[MASK].any(-1) & ~step.last[:, None]) for step, rows in steps]
    assert any(gone.any() for _, gone in out)
    assert not any(present[gone].any() for present, gone in out)


def test_a_player_who_is_away_keeps_the_item_that_it_picked():
    _, steps = played(config_of("AtOnce", leaves="away"), team=TeamConfig(average_rewards=True))
    picked = steps[1][1]
    best = np.where(picked[PRESENT], picked[OFFERS][..., 0], 0)[:, 1].max(-1)
    for away, (_, rows) in enumerate(steps[2:4], 1):
        assert (rows[AWAY.name][:, 1] == away).all() and (rows[MASK][:, 1].sum(-1) == 1).all()
        assert ((rows[OFFERS][:, 1, :, 0] * rows[MASK][:, 1, 2:]).sum(-1) == best).all()
    assert best.any()


@pytest.mark.parametrize("name", ["AtOnce", "InTurn"])
@pytest.mark.parametrize("sides", [None, ((0,), (1,))])
@pytest.mark.parametrize(("form", "mask"), [("table", "observation"), ("sequence", None)])
def test_a_resized_game_has_the_spec_of_the_larger_one(name, sides, form, mask):
    options = {"mask": mask, "second": {"width": 3}, "pay": "shared"}
    configs = (config_of(name, form, room=room, **options) for room in (4, 9))
    small, large = (probe_env(one.model_copy(update={"sides": sides}), 0) for one in configs)
    grown = resized(small, {"offers": 9})
    assert grown == large and not misfit(large, small) and misfit(large, small, "resuming")
    for seat, width in enumerate([1, 3]):
        shapes = {own.name: own.shape for own in own_leaves(grown, seat).values()}
        assert shapes.pop(CUE) == (width,) and shapes.pop(OFFERS) == (9, 2)
        assert [*shapes.values()] == [(10,) if mask else (9,)]
        assert np.flatnonzero(SeatActions(grown, seat).widen(None)).tolist() == [*range(10)]


@pytest.mark.parametrize(
    ("config", "team", "message"),
    [
        (config_of("InTurn", pay="shared"), {"sad": True}, "team.sad: .* a row of offers"),
        (config_of("InTurn", pay="shared"), {"other_play": True}, "team.other_play: .* a row of"),
        (config_of("AtOnce", second={"room": 5}), {}, "room for as many items"),
        (config_of("AtOnce", second={"mask": "observation"}), {}, "one kind of action and mask"),
        (
            EnvConfig(library="openspiel", id="tic_tac_toe", sets={"observation": {}}),
            {},
            "no table",
        ),
    ],
)
def test_what_cannot_work_is_refused(config, team, message):
    with pytest.raises(ConfigError, match=message):
        probe_env(config, 0, TeamConfig(**team))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "form", "returns"),
    [("Shop", "sequence", (STEPS,)), ("InTurn", "table", (2 * STEPS, 2 * STEPS))],
)
def test_workers_take_the_same_picks(name, form, returns):
    config = config_of(name, form, mask="info", **{} if name == "Shop" else {"pay": "shared"})
    assert returns_of(played(config, workers=2)[1]) == {returns}


def test_a_public_pool_refuses_a_sequence():
    with pytest.raises(ConfigError, match=r"Sequence space.*Pad its items to a table"):
        EnvPool(lambda: Shop(form="sequence"), 1)


@FORMS
@pytest.mark.parametrize(("name", "mode"), [("Shops-v0", "NextStep"), ("OnlyShops-v0", "SameStep")])
def test_a_vector_takes_picks_and_gives_legal_ones_to_those_left_out(name, mode, form, mask):
    spec = probe_env(config := config_of(name, form, mask=mask, mode=mode), 0)
    with contextlib.closing(open_envs(config, spec, 8)) as envs:
        assert isinstance(envs, NativeEnvs) and returns_of(by_rule(envs, spec)) == {(STEPS,)}
        step = envs.reset(1)
        for _ in range(STEPS - 1):  # in which the environment raises at an illegal pick
            step = envs.step(step.envs[:1], step.observation[MASK][:1].argmax(-1))


def test_a_vector_with_another_room_is_not_the_task():
    spec = probe_env(config := config_of("Shops-v0", vector_room=9), 0)
    with contextlib.closing(open_envs(config, spec, 2)) as envs:
        assert not isinstance(envs, NativeEnvs) and returns_of(by_rule(envs, spec)) == {(STEPS,)}


def test_staggered_copies_go_on_picking_after_a_cut(monkeypatch):
    monkeypatch.setattr(stagger, "SHORT_EPISODE", 8)
    spec = probe_env(config := config_of("Shop", "sequence", steps=1000), 0)
    with contextlib.closing(open_envs(config, spec, 4)) as envs:
        steps = [
            step for step, _ in by_rule(stagger.staggered(envs, np.random.default_rng(0)), spec)
        ]
    assert any(step.cut is not None for step in steps)
    assert all((step.reward[:, 0] == ~step.first).all() for step in steps)
