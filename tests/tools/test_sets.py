"""Sets from a user's side: `check`, wrong settings, memory, recorded episodes, demonstrations."""

import logging
import re
import shlex

import minari
import numpy as np
import pytest
from item_envs import STEPS, WAIT, Shelf

from qtroupe.actors import EpisodeCollector, EpsilonGreedy
from qtroupe.agents import load_policy
from qtroupe.configs.loading import load_config
from qtroupe.core.errors import ConfigError, RunError
from qtroupe.core.experience import ACTION, RETURN
from qtroupe.core.leaves import MASK
from qtroupe.envs.batched import random_steps
from qtroupe.envs.opening import open_envs, probe_env
from qtroupe.launch import train
from qtroupe.launch.demonstration_table import DemonstrationTable
from qtroupe.launch.preflight.memory import check_fits, run_bytes
from qtroupe.launch.preflight.origin import gather_demonstrations
from qtroupe.launch.preflight.preflight import preflight
from qtroupe.protocol.packing import Unpacker
from qtroupe.tools.check import check, format_check
from qtroupe.tools.dataset import collect_dataset
from qtroupe.tools.evaluation import PlayRequest
from qtroupe.tools.mistakes import RandomPlay
from qtroupe.tools.set_advice import advise_on_sets

PICK, WITH_WAIT = {"pick": True}, {"pick": True, "further_actions": 1}
BRIEF = {"actors.envs": 4, "replay.warmup": 40, "learner.batch_size": 16, "stop.env_steps": 80}
BRIEF |= {"evaluation.episodes": 1, "agent.n_step": 1}


def shelf(entry=None, **kwargs):
    sets = {} if entry is None else {"items": entry}
    return {"env": {"id": "item_envs:Shelf", "kwargs": kwargs, "sets": sets}}


def played(source, overrides=()):
    env = load_config(source, overrides).env
    spec = probe_env(env, 0)
    return env, spec, open_envs(env, spec, 4)


def advice(source, overrides=()):
    env, spec, envs = played(source, overrides)
    (play := RandomPlay(envs, spec)).record(envs, 0, 20, 60)
    return [text for _, text in advise_on_sets(spec, env.sets, play.sample.columns())]


@pytest.mark.parametrize(
    ("entry", "kwargs", "right"),
    [
        (None, {}, PICK),
        (None, {"wait": True, "filler": -1}, PICK | {"padding": -1}),
        (None, {"more": ["sizes"]}, PICK | {"fields": ("sizes",)}),
        (None, {"more": ["valid"], "zeros": True}, PICK | {"present": "valid"}),
        (None, {"form": "stacked"}, PICK),
        (None, {"form": "dicts", "wait": True}, WITH_WAIT),
        ({}, {}, PICK),
        (PICK, {"filler": -1}, PICK | {"padding": -1}),
        (PICK, {"more": ["sizes"]}, PICK | {"fields": ("sizes",)}),
    ],
    ids=str,
)
def test_check_suggests_the_one_setting_after_which_it_has_no_more(entry, kwargs, right):
    source = shelf(entry, mask=True, **kwargs)
    (text,) = advice(source)
    setting = shlex.split(re.search(r"set ('?env\.sets.*)\.$", text)[1])
    assert load_config(source, setting).env.sets["items"].model_dump(exclude_defaults=True) == right
    assert not advice(source, setting)


@pytest.mark.parametrize("name", ["CartPole-v1", "known_envs:Noise-v0"])
def test_check_suggests_no_set_for_vectors_or_images(name):
    assert not advice({"env": {"id": name, "kwargs": {"space": "tree"} if ":" in name else {}}})


def test_check_describes_a_set_and_does_not_take_a_table_for_an_image(monkeypatch):
    monkeypatch.setattr("qtroupe.tools.check._STEPS", 100)
    monkeypatch.setattr("qtroupe.tools.check.check_copies", lambda *_: None)
    text = format_check(check(shelf(WITH_WAIT, form="dicts", wait=True), BRIEF))
    assert "observation['items']['x']: items of float32[5], seen from 1" in text
    assert "set items: a Sequence, with room for 8 items; seen 1 to 4, and 2." in text
    assert "picks one, or is the last and no item" in text and "no likely mistake" in text
    assert "qtroupe present" not in text and "compress" not in text
    text = format_check(check(shelf(mask=True), BRIEF))
    assert "'env.sets.items={pick: true}'" in text and "image" not in text
    for form in ("table", "stacked"):  # without a mask, random play picks what is not there
        with pytest.raises(RunError, match=r"(?s)AssertionError.*'env.sets.items={pick: true}'"):
            check(shelf(form=form, lenient=2), BRIEF)


@pytest.mark.parametrize("form", ["table", "stacked"])
def test_a_mask_may_allow_any_rows_without_an_item(form):
    _, spec, envs = played(shelf(PICK, form=form, mask="random"))
    assert len(list(random_steps(envs, spec, 0, 100, 60))) == 101


def test_an_item_of_zeros_is_refused_however_late_it_comes():
    env, spec, _ = played(shelf(PICK, mask=True))
    envs = open_envs(env.replacing({"kwargs": {"mask": True, "zeros": True}}), spec, 4)
    with pytest.raises(RunError, match="all zeros"):
        list(random_steps(envs, spec, 0, 10, 60))


@pytest.mark.parametrize(
    ("entry", "kwargs", "message", "fix"),
    [
        (PICK, {"form": "stacked", "wait": True}, "items.further_actions=1", "further_actions=1"),
        (PICK, {"zeros": True}, "all zeros.*items.present", "present=valid"),
        ({"max_items": 2}, {"form": "dicts"}, "items, and there is room for 2", "max_items=4"),
    ],
)
def test_an_action_or_item_that_the_agent_would_miss_is_refused(entry, kwargs, message, fix):
    def play(*overrides):
        _, spec, envs = played(shelf(entry, mask=True, more=["valid"], **kwargs), overrides)
        return list(random_steps(envs, spec, 0, 10, 60))

    with pytest.raises((ConfigError, RunError), match=message):
        play()
    assert play(f"env.sets.items.{fix}")


def test_a_sequence_that_may_be_picked_from_is_warned_of_until_it_is_named(caplog):
    for entry in (None, {"pick": False}):
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            played(shelf(entry, form="stacked", mask=True))
        assert ("env.sets.items.pick=true" in caplog.text) == (entry is None)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env.sets=[items]"], "{items: {pick: true}} if"),
        (["env.sets=items"], "{items: {pick: true}} if"),
        (["env.sets.items=true"], "{items: {pick: true}} if"),
        (["env.sets={items: null}"], "and else {items: {}}"),
        (["env.sets={pick: true}"], "pick belongs under a field's name"),
        (["env.sets.items.pik=true"], "Did you mean pick?"),
        (["env.sets.item.pick=true"], "Did you mean items?"),
        (["env.sets.items={}", "env.fields=[time]"], "env.fields: leaves out items"),
    ],
)
def test_miswritten_sets_are_explained(overrides, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        played(shelf(), overrides)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["apex", pytest.param("r2d2", marks=pytest.mark.long), "ppo"])
def test_memory_and_its_limits_follow_the_items_and_not_the_room(algorithm):
    def expected(room, most):
        limit = {} if algorithm == "ppo" else {"replay.max_bytes": "20 MiB"}
        source = shelf(PICK, form="stacked", room=room, most=most) | {"algorithm": algorithm}
        plan = preflight(load_config(source, limit if most < 9 else {}), imports_algorithm=True)
        check_fits(plan, sizes := run_bytes(plan))
        return sizes["learner"], sizes["replay"]

    small, roomy, full = expected(8, 4), expected(5000, 4), expected(64, 64)
    assert roomy == pytest.approx(small, rel=0.01) and full[0] > small[0] + 4 * 2**20


def stored(source):
    """Of some demonstrated transitions: the agent's actions, the pay of each, and the returns."""
    plan = preflight(load_config(source, BRIEF), imports_algorithm=True)
    rows = gather_demonstrations(plan.config, plan.spec)
    table = DemonstrationTable(plan, rows, np.random.default_rng(0), dict)
    batch = Unpacker(plan.layout).unpack(table.sample(64))
    (name,) = [one.name for one in plan.spec.leaves if one.in_set and not one.sizes][:1]
    items, actions = batch.rows[name][0, :, 0, :, 0], batch.records[ACTION][:, 0]
    assert batch.rows[MASK][0, range(64), 0, actions].all()
    pays = np.concatenate([np.tile([WAIT, 0], (64, 1)), items], 1)
    return actions, pays, batch.records[RETURN][:, 0]


@pytest.mark.parametrize("form", ["table", "dicts"])
def test_a_teachers_picks_are_stored_as_the_items_that_it_picked(form):
    teacher = {"start.demonstrations": "item_envs:largest", "start.episodes": 12}
    actions, pays, returns = stored(shelf(WITH_WAIT, form=form, wait=True) | teacher)
    assert pays[range(64), actions] == pytest.approx(returns) and len({*actions}) > 3
    assert ((actions == 0) | (actions == pays.argmax(1))).all() and 0 in actions


@pytest.fixture(scope="module", params=["table", "dicts"])
def run(request, tmp_path_factory):
    """Its form, and the folder of a short run that has learned from demonstrations too."""
    source = shelf(WITH_WAIT, form=request.param, wait=True)
    source |= {"start.demonstrations": "item_envs:largest", "start.episodes": 2}
    folder = tmp_path_factory.mktemp("sets") / "run"
    assert train(source, BRIEF, run_dir=folder, inline=True, quiet=True).updates
    return request.param, folder


@pytest.mark.slow
def test_a_dataset_holds_the_environments_actions_and_teaches_another_size(
    run, tmp_path, monkeypatch
):
    (form, folder), name = run, "shelves-v0"
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    collect_dataset(PlayRequest(folder, 4, 0, 0.8), name)
    for episode in minari.load_dataset(name):
        tables = episode.observations["items"]
        tables = tables["items"]["x"] if form == "dicts" else tables
        pays = np.insert(tables[..., 0], 8, WAIT, 1)
        assert pays[range(STEPS), episode.actions - 2] == pytest.approx(episode.rewards)
        assert (episode.infos[MASK] == (pays > 0)).all()
    taught = {"start.demonstrations": name}
    actions, pays, returns = stored(shelf(WITH_WAIT, form=form, wait=True, room=12) | taught)
    assert pays[range(64), actions] == pytest.approx(returns) and len({*actions}) > 2
    with pytest.raises(ConfigError, match="do not fit"):
        stored(shelf(WITH_WAIT, form="stacked", wait=True) | taught)


@pytest.mark.slow
@pytest.mark.parametrize("room", [pytest.param(8, marks=pytest.mark.long), 20])
def test_the_collector_plays_a_policy_as_a_plain_loop_does_at_any_size(run, room):
    (form, folder), kwargs = run, {"room": room, "most": room // 2, "wait": True}
    policy, envs = load_policy(folder), [Shelf(form, **kwargs) for _ in range(3)]
    with EpisodeCollector(envs, EpsilonGreedy(policy)) as collector:
        episodes = collector.collect(0, settings={"epsilon": [0, 1, 1]})
    tables = episodes.observation["items"]
    pays = np.insert((tables["items"]["x"] if form == "dicts" else tables)[..., 0], room, WAIT, 2)
    taken = np.take_along_axis(pays, episodes.action[..., None] - 2, 2)[..., 0]
    assert taken == pytest.approx(episodes.reward) and (episodes.action_mask == (pays > 0)).all()
    best = np.where(episodes.action_mask, episodes.outputs["q_values"], -np.inf).argmax(-1) + 2
    assert (best == episodes.action).all(0).tolist() == [True, False, False]
    observation, _ = (env := Shelf(form, **kwargs)).reset(seed=0)
    for action in episodes.action[:, 0]:
        assert policy.step(observation, action_mask=np.ones(room + 1, bool)).action == action
        observation, *_ = env.step(action)
