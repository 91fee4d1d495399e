"""Runs that start from other weights, or with demonstrations."""

import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from known_envs import spell_reward
from project_envs import spell_teacher
from support.rig import plan_for
from support.small_runs import lines, run

from qtroupe.agents import DPG, ExplorationContext, Policy, load_policy
from qtroupe.agents.policy.file import read_policy
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.launch import ConfigError, resume, train
from qtroupe.launch.demonstration_table import DemonstrationTable
from qtroupe.launch.preflight.origin import gather_demonstrations
from qtroupe.learner.trainer import Trainer
from qtroupe.protocol.packing import Unpacker
from qtroupe.tools.dataset import collect_dataset
from qtroupe.tools.evaluation import PlayRequest

EXAMPLES = Path(__file__).parents[3] / "examples"
CARTPOLE = {"env.id": "CartPole-v1"}
EPISODES = [(7, False), (1, True), (4, True)]


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return run(tmp_path_factory.mktemp("old"), CARTPOLE | {"evaluation.every": 10**6}).run_dir


def test_a_warm_start_has_the_weights_and_scales_and_nothing_else(tmp_path, old):
    source, folder = shutil.copytree(old, tmp_path / "old"), tmp_path / "new"
    settings = CARTPOLE | {"start.weights": source, "seed": 5, "stop.env_steps": 40}
    settings |= {"actors.epsilon": 0, "evaluation.episodes": 1}
    with mock.patch.object(
        PolicyRunner, "choose", autospec=True, side_effect=PolicyRunner.choose
    ) as spy:
        summary = run(folder, settings)
    before, after = read_policy(source), read_policy(folder / "last.safetensors")
    assert summary.updates == after.updates == 0 < before.updates and summary.env_steps < 50
    assert before.arrays["unit.size"] != 1 and before.arrays["encoders.0.standardizer.batches"]
    for name, array in before.arrays.items():
        np.testing.assert_array_equal(after.arrays[name], array)
    acting = [call.args for call in spy.call_args_list if len(call.args[1].rows["reward"]) == 4]
    assert len(acting) > 5
    for runner, inputs, forward in acting:
        assert (runner.choose(inputs, forward).action == forward.outputs["q"].argmax(-1)).all()
    origin = json.loads((folder / "provenance.jsonl").read_text())["start"]["weights"]
    assert (
        origin["file"] == str(source / "best.safetensors") and origin["updates"] == before.updates
    )

    shutil.rmtree(source)
    assert resume(folder, ["stop.env_steps=300"], inline=True, quiet=True).updates > 0
    batches = read_policy(folder / "last.safetensors").arrays["unit.batches"]
    assert batches > before.arrays["unit.batches"]


def test_exploration_has_no_floor_after_a_warm_start():
    rng, rows = np.random.default_rng(0), {"reward": np.zeros((1, 1))}
    floors = [
        ExplorationContext(rows, np.ones(1, bool), np.zeros(1), 1, 150, rng, {}, warm).floor(600)
        for warm in (False, True)
    ]
    assert floors == [0.75, 0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"agent.network.hidden": [9]}, r"layer torso.0.weight is of shape \[8, 4\] there, and of"),
        ({"env.id": "Acrobot-v1"}, r"layer torso.0.weight .* \[8, 6\] here"),
        ({"algorithm": "r2d2"}, r"layer \S+ is .* there"),
        ({"agent.value_rescaling": True}, "agent.value_rescaling is False there, and True here"),
        ({"start.weights": "nowhere"}, "start.weights: there is no policy at"),
        ({"start": {"weights": None, "demonstrations": "project_envs:failing"}}, "IndexError"),
        ({"start.demonstrations": "project_envs:alway"}, "Did you mean always"),
        (
            {"start.demonstrations": {"id": "project_envs:always", "kwargs": {"action": 2}}},
            "no legal",
        ),
        (
            {"start.demonstrations": {"id": "project_envs:always", "kwargs": {"action": 0.5}}},
            "one action",
        ),
        ({"start.demonstrations": "lab/none-v0"}, "neither a function"),
        (
            {"start": {"demonstrations": "project_envs:always", "share": 0.999}},
            "leaves replay nothing",
        ),
    ],
)
def test_what_does_not_fit_is_refused_at_once(tmp_path, old, overrides, message, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    with pytest.raises(ConfigError, match=message):
        run(tmp_path / "run", CARTPOLE | {"start.weights": old} | overrides)
    assert not (tmp_path / "run").exists()


def demonstrated(**settings):
    start = {"demonstrations": "project_envs:spell_teacher", "episodes": 70}
    plan = plan_for("Spell", {"episodes": EPISODES, "masked": True}, start=start, **settings)
    rows, weights = gather_demonstrations(plan.config, plan.spec), PolicyRunner(plan.agent).export()
    table = DemonstrationTable(plan, rows, np.random.default_rng(0), lambda: weights)
    return plan, table, Unpacker(plan.layout).unpack(table.sample(len(table._table)))


def test_each_demonstrated_step_becomes_the_right_transition():
    _, _, batch = demonstrated(agent__gamma=0.5, env__frame_stack=2)
    stacks, seen = batch.rows["observation"][:, :, 0], set()
    for item, (name, episode, step) in enumerate(stacks[0, :, -1].astype(int).tolist()):
        length, terminates = EPISODES[(name + episode) % 3]
        steps = range(step, min(step + 3, length))
        actions = [spell_teacher([name, episode, one]) for one in steps]
        rewards = [spell_reward(episode, *pair) for pair in zip(steps, actions, strict=True)]
        ends = terminates and steps.stop == length
        assert batch.records["action"][item, 0] == actions[0]
        assert batch.records["return"][item, 0] == np.dot(rewards, 0.5 ** np.arange(len(steps)))
        assert batch.records["discount"][item, 0] == (0 if ends else 0.5 ** len(steps))
        assert stacks[1, item].tolist() == [[name, episode, steps.stop + lag] for lag in (-1, 0)]
        assert stacks[0, item, 0].tolist() == ([name, episode, step - 1] if step else [0, 0, 0])
        seen.add((name, step))
    assert seen == {(name, t) for name in range(64) for t in range(EPISODES[name % 3][0])}


def test_demonstrated_sequences_have_the_states_of_the_newest_weights():
    sizes = {"agent__sequence_length": 2, "agent__burn_in": 1, "agent__stride": 2}
    plan, table, batch = demonstrated(algorithm="r2d2", **sizes)
    runner = PolicyRunner(plan.agent)
    runner.load(table._weights())
    for item in np.flatnonzero(batch.before)[:12]:
        name, episode, first = batch.rows["observation"][0, item, 0].astype(int).tolist()
        policy, state, action, reward = Policy(runner), None, -1, 0
        for step in range(first):
            decision = policy.step_batch([[name, episode, step]], state, reward, None)
            state, action = decision.state, spell_teacher([name, episode, step])
            state["previous_action"][:], reward = action, spell_reward(episode, step, action)
        assert batch.rows["previous_action"][0, item, 0] == action
        np.testing.assert_allclose(batch.records["state"][item], state["state"], atol=1e-5)
    for array in table._weights().values():
        array *= 0
    assert [table.sample(10**4).records["state"].any() for _ in range(50)][-2:] == [True, False]


@pytest.mark.parametrize(
    "settings", [{}, {"algorithm": "r2d2", "actors.count": 2, "replay.shards": 2}]
)
def test_demonstrations_keep_their_share_through_eviction_and_a_resume(tmp_path, settings):
    module = tmp_path / "gone.py"
    module.write_text("def teacher(observation):\n    return observation[0] == 0\n")
    settings = settings | {"start": {"demonstrations": "gone:teacher", "imitation_updates": 10}}
    settings |= {"replay.capacity": 520, "replay.ratio": 4, "env.wrappers": ["project_envs:Bonus"]}
    with mock.patch.object(Trainer, "stage", autospec=True, side_effect=Trainer.stage) as spy:
        with mock.patch.object(sys, "path", [str(tmp_path), *sys.path]):
            first = run(tmp_path / "run", settings | {"stop.env_steps": 1200})
        del sys.modules["gone"]
        module.unlink()
        last = resume(first.run_dir, ["stop.env_steps=1600"], inline=True, quiet=True)
    batches = [call.args[1] for call in spy.call_args_list if "imitation" in call.args[1].records]
    assert len(batches) >= last.updates > first.updates > 10
    for update, batch in enumerate(batches):
        actions = batch.records.get("action", batch.rows.get("previous_action", [None])[-1])
        assert len(batch.keys) == 32 and (actions[24:] == 1).all() and not (actions[:24] == 1).all()
        weight = max(0, 1 - update / 10)
        assert batch.records["imitation"][:, 0] == pytest.approx([0] * 24 + [weight] * 8, abs=0.11)
    progress = lines(first.run_dir, "progress")[-1]
    assert 1600 <= progress["env_steps"] < 1610 and progress["stored_steps"] <= 520


def test_a_minari_dataset_gives_the_same_rows_as_its_teacher(tmp_path, old, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    made = collect_dataset(PlayRequest(old, 3, 0, 0), "lab/pole-v0")
    for number, source in enumerate(["lab/pole-v0", made["path"]]):
        folder = run(tmp_path / f"run{number}", CARTPOLE | {"start.demonstrations": source}).run_dir
        facts = json.loads((folder / "provenance.jsonl").read_text())["start"]["demonstrations"]
        assert facts == {"source": source} | {key: made[key] for key in facts if key != "source"}
    plan = plan_for("Forever", env__id="CartPole-v1", start__demonstrations="lab/pole-v0")
    rows, policy = gather_demonstrations(plan.config, plan.spec), load_policy(old)
    going = ~rows["last"][:-1]
    chosen = policy.step_batch(rows["observation"][:-1, 0]).action
    assert (chosen == rows["previous_action"][1:, 0])[going].all()
    assert (rows["terminated"] == rows["last"]).all() and rows["last"].sum() == 3
    with pytest.raises(ConfigError, match=r"spaces of lab/pole-v0 do not fit Acrobot-v1"):
        run(tmp_path / "other", {"env.id": "Acrobot-v1", "start.demonstrations": "lab/pole-v0"})
    Path(made["path"], "data/main_data.hdf5").write_text("a pointer to a large file")
    with pytest.raises(ConfigError, match="Minari cannot read"):
        gather_demonstrations(plan.config, plan.spec)


@pytest.mark.parametrize("algorithm", ["apex", pytest.param("r2d2", marks=pytest.mark.long)])
@pytest.mark.slow
def test_a_lock_is_opened_with_a_careless_teacher(tmp_path, monkeypatch, algorithm):
    monkeypatch.syspath_prepend(EXAMPLES)
    settings = {"algorithm": algorithm, "start.demonstrations": "lock:careless_teacher"}
    settings |= {"stop": {"seconds": None, "env_steps": 60_000}, "evaluation.every": 2000}
    summary = train(EXAMPLES / "lock.yaml", settings, run_dir=tmp_path, inline=True, quiet=True)
    teacher = json.loads((tmp_path / "provenance.jsonl").read_text())["start"]["demonstrations"]
    assert teacher["mean_return"] < 0.5 and summary.eval_return == 1


@pytest.mark.slow
def test_dpg_imitates_its_teacher_where_no_reward_speaks(tmp_path):
    teacher = {"id": "project_envs:always", "kwargs": {"action": [1.0]}}
    settings = {"env.id": "Pendulum-v1", "algorithm": "dpg", "agent.reward_clip": 1e-9}
    settings |= {"start": {"demonstrations": teacher, "episodes": 2, "imitation": 100}}
    summary = run(
        tmp_path, settings | {"replay.ratio": 8, "learner.lr": 5e-3, "evaluation.episodes": 1}
    )
    policy = load_policy(summary.run_dir / "last.safetensors")
    assert isinstance(policy.runner.algorithm, DPG)
    assert policy.step([-1, 0, 0]).action == pytest.approx([1], abs=0.25)
