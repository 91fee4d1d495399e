"""Every ordinary way of giving legal actions reaches the agent, and any other is refused."""

import contextlib
import dataclasses

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from masked_envs import (
    LENGTH,
    START,
    Blank,
    Contrary,
    Lookalike,
    Masker,
    NeedsState,
    Pair,
    Renumbered,
    Turning,
    Undefined,
    legal_at,
)
from support.rig import plan_of

from qtroupe.actors import Choice, EpisodeCollector
from qtroupe.agents.policy.policy import Policy
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.configs.loading import load_config
from qtroupe.core.errors import ConfigError
from qtroupe.envs import EnvPool
from qtroupe.envs.masks import MaskReader
from qtroupe.envs.opening import open_envs, probe_env
from qtroupe.envs.spaces import describe_spaces

pytestmark = pytest.mark.usefixtures("forked_workers")


def configured(way, **env):
    kwargs = {"way": way} | env.pop("kwargs", {})
    return load_config({"env": {"id": Turning, "kwargs": kwargs} | env})


def assert_masked(config, since=0, **options):
    spec = probe_env(config.env, 0, config.team)
    with contextlib.closing(open_envs(config.env, spec, 2, **options)) as envs:
        step = envs.reset(0)
        for _ in range(4 * LENGTH):
            times, masks = step.observation["observation['obs']"], step.observation["action_mask"]
            going = ~step.last & (times[:, 0] >= since)
            assert np.array_equal(masks[going], legal_at(times)[going])
            step = envs.step(step.envs, masks.argmax(-1))
    return spec


WAYS = [
    "method:action_masks",
    "method:action_masks:bools",
    "method:valid_action_mask",
    "method:legal_actions:list",
    "attribute:action_mask",
    "info:action_masks",
    "info:legal_actions:list",
    "info:avail_actions",
    "observation:action_masks",
    "observation:mask",
    "nested:action_mask",
]


@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_giving_a_mask_is_used(way):
    assert_masked(configured(way, wrappers=["gymnasium.wrappers:RecordEpisodeStatistics"]))


@pytest.mark.parametrize("way", ["method:action_masks", "info:action_masks", "nested:action_mask"])
def test_a_native_vector_gives_its_masks(way):
    assert_masked(configured(way, id="TurningVector-v0"))


@pytest.mark.parametrize("way", ["method:action_masks", "info:action_mask"])
def test_a_native_vector_that_lacks_the_mask_is_passed_over(way):
    assert_masked(configured(way, id="TurningSilent-v0"))


def test_a_wrappers_method_is_used_in_a_pool():
    wrappers = [Masker, "gymnasium.wrappers:RecordEpisodeStatistics"]
    assert_masked(configured("none:none", wrappers=wrappers), workers=1)


def test_fields_keep_the_mask():
    assert_masked(configured("observation:action_masks", fields=["obs"]))


def test_the_collector_and_the_public_pool_find_masks():
    def first_legal(turn):
        return Choice(START + turn.action_mask.argmax(1))

    ways = ["method:action_masks", "info:legal_actions:list"]
    pool = EnvPool([lambda way=way: Turning(way) for way in ways], workers=1)
    assert np.array_equal(pool.reset()[1]["action_mask"], legal_at([0, 0]))
    for envs in (pool, [Turning(way) for way in ways]):
        with EpisodeCollector(envs, first_legal) as collector:
            masks = collector.collect().action_mask
        assert np.array_equal(masks, legal_at(np.arange(LENGTH)[:, None].repeat(2, 1)))


@pytest.mark.parametrize(
    ("way", "env", "message"),
    [
        ("method:action_masks:short", {}, r"action_masks\(\) has shape \(2,\), not \(3,\)"),
        ("info:action_masks:logits", {}, r"info\['action_masks'\] holds -1"),
        ("info:action_masks", {"wrappers": [Contrary]}, r"and action_masks\(\) differ"),
        ("none:none", {"wrappers": [NeedsState]}, "action_mask of .* needs arguments"),
        ("nested:action_mask", {"fields": ["obs"]}, "takes action_mask out"),
        (
            "observation:action_mask",
            {"wrappers": ["gymnasium.wrappers:FlattenObservation"]},
            "takes action_mask out",
        ),
    ],
)
def test_a_mask_that_cannot_be_used_is_refused_with_a_way_out_that_works(way, env, message):
    with pytest.raises(ConfigError, match=f"{message}.*env.mask=null"):
        probe_env(configured(way, **env).env, 0)
    assert probe_env(configured(way, **env, mask=None).env, 0).mask_source is None


@pytest.mark.parametrize(("form", "workers"), [({}, 0), ({}, 1), ({"id": "TurningVector-v0"}, 0)])
def test_a_mask_that_comes_late_is_refused_until_it_is_announced(form, workers):
    late = {"kwargs": {"since": 2}} | form
    config = configured("info:action_masks", **late)
    envs = open_envs(config.env, probe_env(config.env, 0), 1, workers=workers)
    step = envs.step(envs.reset(0).envs, np.ones((1, 1), int))
    with contextlib.closing(envs), pytest.raises(ConfigError, match=r"env\.mask=later"):
        envs.step(step.envs, np.zeros((1, 1), int))
    assert_masked(configured("info:action_masks", **late, mask="later"), since=2, workers=workers)


@pytest.mark.parametrize(
    ("way", "choice"),
    [
        ("info:free", "info.free"),
        ("method:free", "env.free"),
        ("nested:free", "observation.agent.free"),
    ],
)
def test_any_other_name_can_be_configured(way, choice):
    assert probe_env(configured(way).env, 0).mask_source is None
    assert_masked(configured(way, mask=choice))


@pytest.mark.parametrize(
    ("way", "place"), [("info:mask", "info.mask"), ("observation:allowed", "observation.allowed")]
)
def test_what_may_be_a_mask_is_pointed_out(caplog, way, place):
    with caplog.at_level("INFO", "qtroupe"):
        assert probe_env(configured(way).env, 0).mask_source is None
    assert [f"env.mask={place}" in record.fix for record in caplog.records] == [True]


def test_a_count_of_legal_actions_is_no_mask():
    for way in ("info:legal_actions:count", "method:valid_actions:count"):
        assert probe_env(configured(way).env, 0).mask_source is None


@pytest.mark.parametrize(
    ("kind", "workers"), [("squares", 0), ("squares", 1), ("pairs", 0), ("raises", 0)]
)
def test_legal_moves_that_are_no_actions_are_passed_over(caplog, kind, workers):
    config = configured("none:none", wrappers=[{"id": Lookalike, "kwargs": {"kind": kind}}])
    with caplog.at_level("INFO", "qtroupe"):
        spec = probe_env(config.env, 0)
    assert spec.mask_source is None
    assert "env.legal_moves of" in caplog.text
    assert probe_env(config.env, 1, stored=spec) == spec
    with contextlib.closing(open_envs(config.env, spec, 1, workers=workers)) as envs:
        step = envs.reset(1)  # with this seed, the squares happen to be actions
        for _ in range(2 * LENGTH):
            step = envs.step(step.envs, np.zeros((1, 1), int))
            assert "action_mask" not in step.observation


def read_of_two(values, choice="auto"):
    spec = describe_spaces("Two", Discrete(2), Discrete(2), choice)
    reader = MaskReader(None, dataclasses.replace(spec, mask_source="info"))
    return [reader.read(None, {"valid_actions": one}, False).tolist() for one in values]


@pytest.mark.parametrize(
    ("values", "choice"),
    [
        ([[0, 1], [1], [0]], "auto"),
        (np.int8([[1, 1], [0, 1], [1, 0]]), "auto"),
        ([[True, True], [False, True], [True, False]], "auto"),
        ([[1, 1], [0, 1], [1, 0]], "info.valid_actions:flags"),
    ],
)
def test_two_actions_may_have_flags_or_a_list(values, choice):
    assert read_of_two(values, choice) == [[1, 1], [0, 1], [1, 0]]


@pytest.mark.parametrize("values", [[[1, 1]], [[0, 1], [1, 0]]])
def test_two_flags_that_could_be_taken_for_a_list_are_refused(values):
    with pytest.raises(ConfigError, match=r"set env\.mask=info\.valid_actions:flags"):
        read_of_two(values)


def test_a_base_class_may_leave_action_masks_undefined():
    assert probe_env(configured("none:none", wrappers=[Undefined]).env, 0).mask_source is None


def test_a_list_of_legal_actions_is_used_in_a_pool():
    assert_masked(configured("method:legal_actions:list"), workers=1)


def test_a_list_of_actions_does_not_pass_a_wrapper_that_renumbers_them():
    config = configured("method:legal_actions:list", wrappers=[Renumbered])
    assert probe_env(config.env, 0).mask_source is None


def test_the_key_action_mask_overrules_another_mask_with_a_warning(caplog):
    assert_masked(configured("info:action_mask", wrappers=[Contrary]))
    assert caplog.text.count("and action_masks() differ") == 1


def test_an_action_mask_may_be_none_at_first():
    assert_masked(configured("info:action_mask", kwargs={"since": 2}, wrappers=[Blank]), since=2)


def test_a_vectors_info_may_hold_lists_and_totals():
    assert_masked(configured("info:action_mask", id="TurningUntidy-v0"))


@pytest.mark.parametrize("way", ["method:action_masks", "info:action_masks", "nested:action_mask"])
def test_a_run_that_was_made_without_a_mask_goes_on_without_it(way):
    config = configured(way)
    stored = probe_env(configured(way, mask=None).env, 0)  # as older releases saw it
    spec = probe_env(config.env, 0, stored=stored)
    assert spec == stored
    assert "action_mask" not in open_envs(config.env, spec, 1).reset(0).observation


def policy_for(way):
    config = configured(way)
    return Policy(PolicyRunner(plan_of(config, probe_env(config.env, 0)).agent))


def test_a_policy_takes_the_mask_as_its_environment_gives_it():
    nested, listed = policy_for("nested:action_mask"), policy_for("method:legal_actions:list")
    for index, only in enumerate(np.eye(3, dtype=np.int8)):
        assert nested.step({"obs": 0, "agent": {"action_mask": only}}).action == START + index
        assert listed.step({"obs": 0}, action_mask=[START + index]).action == START + index
        assert listed.step({"obs": 0}, action_mask=only).action == START + index
    with pytest.raises(ValueError, match=r"trained with legal_actions\(\)"):
        listed.step({"obs": 0})
    with pytest.raises(ValueError, match=r"trained with info\['action_masks'\]"):
        policy_for("info:action_masks").step({"obs": 0})


@pytest.mark.parametrize(
    ("way", "by_agent", "name"),
    [
        ("method:action_masks", False, "action_masks()"),
        ("method:action_masks", True, "action_masks()"),
        ("info:legal_moves:list", False, "info['legal_moves']"),
        ("nested:action_mask", False, "observation['agent']['action_mask']"),
    ],
)
def test_a_team_gets_its_masks(monkeypatch, way, by_agent, name):
    monkeypatch.setattr("qtroupe.envs.multiagent.random_play._STEPS", 20)
    config = configured(way, id=Pair, library="pettingzoo", kwargs={"by_agent": by_agent})
    spec = assert_masked(config)
    assert spec.mask_name == name
    older = probe_env(config.env, 0, stored=dataclasses.replace(spec, detects_masks=False))
    assert open_envs(config.env, older, 1).reset(0).observation["action_mask"].all()
