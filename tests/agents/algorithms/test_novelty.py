"""The novelty bonus: its two counts, what it pays, who follows it, and what never sees it."""

import collections
import copy
import importlib
import json

import numpy as np
import pytest
import torch
from known_envs import SPACES
from support.frozen import Frozen
from support.inference import check_remote_against_local
from support.onnx_files import SPELL, check_onnx_episodes
from support.played import Played
from support.rig import OBSERVATION, SCALED, plan_for

from qtroupe.agents import ExplorationContext, load_policy
from qtroupe.agents.algorithms.novelty import CellCounts, EpisodeCounts
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.core.leaves import Leaf
from qtroupe.launch import resume, train
from qtroupe.learner.trainer import Trainer

OFF = {"algorithm": {"id": "novelty", "kwargs": {"bonus": 0}}}
VECTOR = Leaf((), (3,), "float32")


def context_for(observations, carried, envs=None):
    count = len(observations)
    rows, envs = {OBSERVATION: observations[:, None]}, np.arange(count) if envs is None else envs
    rng = np.random.default_rng(0)
    return ExplorationContext(rows, np.zeros(count, bool), envs, 32, 10**6, rng, carried)


@pytest.mark.parametrize(
    "leaf", [VECTOR, Leaf((), (), "int16"), Leaf((), (7, 7, 3), "uint8"), Leaf((), (5,), "bool")]
)
def test_an_episodes_counts_equal_a_dictionarys(leaf):
    rng, carried, seen = np.random.default_rng(0), {}, collections.Counter()
    kinds = rng.integers(2 if leaf.dtype == "bool" else 9, size=(6, *leaf.shape)).astype(leaf.dtype)
    for _ in range(60):
        observations, made = kinds[rng.integers(6, size=2)], rng.integers(3, size=(2, 1, 1))
        counts = EpisodeCounts(context_for(observations, carried), [leaf], 3)
        for env, key in enumerate(one.tobytes() for one in observations):
            assert counts.tries[env, 0].tolist() == [seen[env, key, one] for one in range(3)]
            assert counts.visits[env, 0] == counts.tries[env, 0].sum()
            seen[env, key, made[env, 0, 0]] += 1
        counts.add(made)
    assert max(seen.values()) > 4


def test_a_long_episode_never_takes_a_new_observation_for_an_old_one():
    carried = {}
    for step in range(6000):
        counts = EpisodeCounts(context_for(np.float32([[step, 0, 1]]), carried), [VECTOR], 2)
        assert not counts.visits.any() and not counts.tries.any()
        counts.add(np.zeros((1, 1, 1), int))


def rarest(cells, leaf, values):
    return cells.add(
        {leaf.name: torch.as_tensor(values)}, torch.ones(len(values), dtype=torch.bool)
    ).tolist()


@pytest.mark.parametrize(
    ("leaf", "high"),
    [
        (Leaf((), (), "int64", (0,), (500,)), 499),
        (Leaf((), (400,), "float32"), 1),
        (Leaf((), (2,), "float32"), 1e-9),
        (Leaf((), (2,), "float64"), 1e9),
        (Leaf((), (7, 7, 3), "uint8"), 1),
        (Leaf((), (3, 84, 84), "uint8"), 255),
    ],
)
def test_the_run_counts_vectors_categories_and_images_at_any_scale(leaf, high):
    usual, rare = np.zeros((2, *leaf.shape), leaf.dtype)[:, None]
    rare.reshape(-1)[: 1 + rare.size // 100] = high
    cells = CellCounts([leaf])
    assert rarest(cells, leaf, np.concatenate([usual] * 5 + [rare] * 2)) == [5] * 5 + [2] * 2
    assert rarest(cells, leaf, rare) == [3]


def test_a_blank_row_widens_no_range():
    leaf, values = Leaf((), (1,), "float32"), torch.tensor([[1000.0], [1010], [1010], [0]])
    counts = CellCounts([leaf]).add({leaf.name: values}, values[:, 0] > 0)
    assert counts.tolist() == [1, 2, 2, 0]


def test_a_new_combination_of_known_values_is_rare():
    leaf = Leaf((), (2,), "int64", (0, 0), (9, 9))
    cells = CellCounts([leaf])
    rarest(cells, leaf, [[1, 2]] * 50 + [[2, 1]] * 50)
    assert rarest(cells, leaf, [[1, 1], [1, 2]]) == [1, 51]


@pytest.mark.parametrize("leaf", [Leaf((), (24,), "float32"), Leaf((), (8, 8, 3), "uint8")])
def test_pure_noise_stops_being_rare(leaf):
    rng, cells = np.random.default_rng(0), CellCounts([leaf])
    for _ in range(10):
        counts = rarest(cells, leaf, rng.uniform(0, 255, (2000, *leaf.shape)).astype(leaf.dtype))
    assert np.median(counts) > 50


@pytest.mark.parametrize("sides", [(84, 84), (21, 9), (32, 17)])
def test_a_large_image_is_averaged_down_as_torchs_pooling_does(sides):
    images = torch.randint(256, (5, 3, *sides), dtype=torch.uint8, generator=torch.Generator())
    levels = CellCounts([Leaf((), (3, *sides), "uint8")]).levels[0]
    wanted = torch.nn.functional.adaptive_avg_pool2d(images.float(), [min(n, 16) for n in sides])
    assert torch.equal(levels._as_pixels(images), wanted.flatten(2).mT)


def novel(transport, env="Spell", **settings):
    return Frozen(transport, env, algorithm="novelty", **settings)


def test_the_bonus_is_for_a_first_visit_and_falls_with_the_count(transport):
    frozen = novel(transport, env="Corridor", kwargs={}, actors__epsilon=1)
    trainer = frozen.trainer
    batch = trainer.view(trainer.stage(frozen.batch).delivery.tensors)
    bonus, _ = trainer.algorithm.bonus(batch)
    rows, valid = batch.next_rows, batch.valid
    places, first = rows[OBSERVATION][valid].tolist(), rows["extras"][valid]
    visits = torch.tensor([places.count(one) for one in places])
    wanted = first / visits
    assert 0 < first.mean() < 1 and len(set(visits.tolist())) > 1
    assert torch.allclose(bonus[valid], 0.04 * wanted / wanted.mean())


def test_the_tasks_head_never_learns_from_the_bonus(transport):
    on = novel(transport)
    twin = copy.deepcopy(on.trainer)
    twin.algorithm.options = twin.algorithm.Options(bonus=0)
    for trainer in (on.trainer, twin):
        trainer.update(on.batch)
    ours, theirs = (one.algorithm.network.head for one in (on.trainer, twin))
    assert torch.allclose(ours.task.weight, theirs.task.weight, atol=1e-6)
    assert not torch.allclose(ours.novelty.weight, theirs.novelty.weight, atol=1e-4)


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_environments_follow_the_bonus_by_their_weights_at_any_scale_of_rewards(scale):
    algorithm = {"id": "novelty", "kwargs": {"weights": [0, 0.5, 4]}}
    plan = plan_for(
        "Spell", algorithm=algorithm, actors__epsilon=0, agent__network__output_scale=scale
    )
    outputs = {"q": scale * np.float32([1, 0.9, 0]), "novelty_q": np.float32([0, 0.5, 1])}
    outputs = {name: np.tile(one, (6, 1, 1)) for name, one in outputs.items()}
    algorithm = PolicyRunner(plan.agent).algorithm
    acted = algorithm.explore(outputs, context_for(np.zeros((6, 3), "f"), {}))
    assert acted.action[:, 0].tolist() == [0, 1, 2] * 2
    tensors = {name: torch.from_numpy(one) for name, one in outputs.items()}
    assert not algorithm.decide(tensors, None)["action"].any()


@pytest.mark.parametrize(
    ("settings", "actions"),
    [({"algorithm__kwargs__repeat_penalty": 0.6}, [0, 1, 0, 1, 2]), (OFF, [0] * 5)],
)
def test_an_action_that_changes_nothing_gives_way_to_the_next_best(settings, actions):
    plan = plan_for("Spell", **{"algorithm": "novelty", "actors__epsilon": 0} | settings)
    algorithm, carried = PolicyRunner(plan.agent).algorithm, {}
    outputs = {"q": np.float32([[[0.9, 0.8, 0]]]), "novelty_q": np.zeros((1, 1, 3), "f")}
    steps = [
        algorithm.explore(outputs, context_for(np.zeros((1, 3), "f"), carried)) for _ in range(5)
    ]
    assert [one.action.item() for one in steps] == actions
    assert [one.extras.item() for one in steps] == [settings is not OFF, 0, 0, 0, 0]


@pytest.mark.parametrize("illegal", [-50, 0.5, 50])
def test_the_penalty_does_not_depend_on_an_illegal_actions_value(illegal):
    settings = {"actors__epsilon": 0, "algorithm__kwargs__repeat_penalty": 0.4}
    algorithm = PolicyRunner(plan_for("Spell", algorithm="novelty", **settings).agent).algorithm
    outputs = {"q": np.float32([[[1, 0, illegal]]]), "novelty_q": np.zeros((1, 1, 3), "f")}
    context = context_for(np.zeros((1, 3), "f"), {})
    context.rows["action_mask"] = np.array([[[True, True, False]]])
    assert [algorithm.explore(outputs, context).action.item() for _ in range(5)] == [0, 0, 0, 1, 0]


def test_an_action_that_was_never_taken_at_a_place_gains_value(transport):
    frozen = novel(transport, env="Corridor", kwargs={}, actors__epsilon=1)
    trainer, algorithm = frozen.trainer, frozen.trainer.algorithm
    frozen.batch.rows["previous_action"][:] = 0  # as if it had only ever taken that one
    for _ in range(150):
        trainer.update(frozen.batch)
    batch = trainer.view(trainer.stage(frozen.batch).delivery.tensors)
    q = batch.current(algorithm.network)["novelty_q"][batch.valid]
    assert (q[:, 1] - q[:, 0]).min() > 0.3


def test_a_checkpoint_keeps_the_runs_counts(transport):
    frozen = novel(transport)
    for _ in range(3):
        frozen.trainer.update(frozen.batch)
    resumed, forgetful = Trainer(frozen.plan.agent), Trainer(frozen.plan.agent)
    for trainer in (resumed, forgetful):
        trainer.import_state(frozen.trainer.export_state())
    forgetful.algorithm.cells.counts.zero_()
    wanted = frozen.trainer.update(frozen.batch)
    assert (resumed.update(frozen.batch) == wanted).all()
    assert (forgetful.update(frozen.batch) != wanted).any()


@pytest.mark.parametrize("space", sorted(SPACES))
def test_every_observation_space_gets_a_bonus(transport, space):
    frozen = novel(transport, "Noise", kwargs={"space": space})
    assert np.isfinite(frozen.trainer.update(frozen.batch)).all()
    assert frozen.trainer.algorithm.mean_novelty > 0


@pytest.mark.parametrize("method", ["independent", "vdn"])
def test_each_player_of_a_team_gets_its_own(method):
    played = Played("SpellInTurn", "novelty", method)
    assert np.isfinite(played.trainer.update(played.batch)).all()
    assert played.batch.rows["extras"].shape[2] == 3 and played.trainer.algorithm.mean_novelty > 0


def test_remote_inference_explores_as_local_does():
    chunks = check_remote_against_local(algorithm="novelty")
    assert any(chunk.rows["extras"].any() for chunk in chunks)


@pytest.mark.slow
def test_onnx_runtime_plays_as_the_policy_does_with_two_heads_and_no_core(tmp_path):
    settings = SCALED | {"algorithm": "novelty", "agent__network__core": None}
    check_onnx_episodes(tmp_path, "Spell", SPELL, **settings)


@pytest.mark.slow
def test_the_preset_finds_deep_seas_treasure_and_values_and_scores_it_without_the_bonus(
    tmp_path, monkeypatch, request
):
    monkeypatch.chdir(request.config.rootpath / "examples")
    monkeypatch.syspath_prepend(".")
    # Random play takes 65,536 episodes for each find, and this has at most 10,000.
    settings = {"env": {"id": "hard_exploration:DeepSea", "kwargs": {"size": 16}}}
    settings |= {"stop": {"env_steps": 160_000, "eval_return": 0.98}}
    settings["evaluation"] = {"every": 5000, "episodes": 1, "confirmation_episodes": 1}
    summary = train("explore", settings, run_dir=tmp_path / "run", inline=True)
    lines = (summary.run_dir / "metrics.jsonl").read_text().splitlines()
    lines = [json.loads(line) for line in lines]
    assert [one["eval_return"] for one in lines if "eval_return" in one][-1] == pytest.approx(0.99)
    assert max(one.get("train_return", 0) for one in lines) <= 0.9901
    # The path is right before its values have settled.
    resume(
        summary.run_dir,
        {"stop": {"env_steps": summary.env_steps + 25_000, "eval_return": None}},
        inline=True,
    )
    policy = load_policy(summary.run_dir / "last.safetensors")
    env = importlib.import_module("hard_exploration").DeepSea(16)
    observation, reward = env.reset()[0], 0.0
    for _ in range(16):
        decision = policy.step(observation, reward)
        observation, reward, *_ = env.step(decision.action)
    assert decision.q_values.max() == pytest.approx(1, rel=0.1)
