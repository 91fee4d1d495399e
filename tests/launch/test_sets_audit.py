"""Through real processes, the learner gets each step's own items, action and outputs."""

import functools

import numpy as np
import pytest
import torch
from audited_sets import (
    KIND,
    MASK,
    MOST,
    NOTHING,
    PRESENT,
    SEEN,
    SPELL,
    TAKEN,
    USED,
    WAIT,
    WHEN,
    by_name,
    episode_steps,
    reward_at,
    shown_at,
)

from qtroupe.agents import load_policy

STEPS = 800
MEMORY = {"agent.network.core": "lstm", "agent.network.lstm": 8, "agent.sequence_length": 4}
ROLLOUTS = {"algorithm": "audited_sets:AuditedPPO", "agent.rollout_length": 10}
REPLAY = {"replay.warmup": 100, "replay.ratio": 2, "replay.alpha": 0}
ALGORITHMS = {
    "apex": REPLAY | {"algorithm": "audited_sets:AuditedApeX"},
    "r2d2": REPLAY | MEMORY | {"algorithm": "audited_sets:AuditedR2D2", "agent.burn_in": 2},
    "ppo": ROLLOUTS | {"agent.network.core": None},
    "recurrent_ppo": ROLLOUTS | MEMORY,
}
FORMS = {"table": {}, "padded": {"room": 300}, "sequence": {"room": 40, "sequence": True}}
# So that the actors' weights are the learner's, however old they are.
FROZEN = {
    "learner.lr": 1e-20,
    "agent.network.normalize_inputs": False,
    "agent.network.output_scale": 1,
}


def train(commands, algorithm, form, settings):
    config = {
        "env.id": "audited_sets:Stall",
        "env.kwargs": {"folder": str(commands.folder)} | FORMS[form],
        "env.sets": {"items": {"pick": True, "further_actions": 1}},
        "agent.network.hidden": [16],
        "agent.network.item_hidden": [16, 16],
        "actors": {"count": 2, "envs": 3, "stagger": False},
        "learner.batch_size": 32,
        "evaluation.episodes": 2,
        "stop.env_steps": STEPS,
    }
    config = commands.config(config | ALGORITHMS[algorithm] | settings)
    result = commands.invoke("train", config, "--run-dir=run")
    assert result.returncode == 0, result.stderr
    assert not any(
        row["restarts"] or row["refused_requests"] for row in commands.metrics("progress")
    )


def read(commands, name, dtype):
    """Each row, with when it was shown."""
    rows = np.fromfile(commands.folder / name, dtype)
    return list(zip(map(tuple, rows["when"].astype(int).tolist()), rows, strict=True))


def check_items(commands):
    counts = set()
    for when, row in read(commands, "seen", SEEN):
        _, items, legal = shown_at(*when)
        assert (row["items"][: len(items)] == items).all() and not row["items"][len(items) :].any()
        assert np.flatnonzero(row["legal"]).tolist() == legal
        counts.add(len(items))
    assert counts == set(range(MOST + 1))


def check_actions(commands):
    taken = {
        when: int(row["named"]) for when, row in read(commands, "taken", TAKEN) if when[0] >= 0
    }
    assert all(named in shown_at(*when)[2] for when, named in taken.items())
    used = {(when, int(row["named"])) for when, row in read(commands, "used", USED)}
    assert used <= taken.items() and len(used) > STEPS / 4
    assert {named for _, named in used} > {WAIT, NOTHING, 0, 1, 2, 3}


@torch.no_grad()
def plain_outputs(runner, copy, episode):
    """An episode's outputs by name, for its items in their own order and with no padding."""
    state = runner.state_shape and torch.zeros(1, 1, *runner.state_shape)
    previous, found = -1, []
    for t in range(episode_steps(copy, episode)):
        when, items, legal = shown_at(copy, episode, t)
        present = np.arange(max(1, len(items))) < len(items)
        items = items if len(items) else np.zeros((1, 5), "f")
        mask = np.isin([WAIT, NOTHING, *range(len(items))], legal)
        rows = {WHEN: when, SPELL: items[:, :4], KIND: items[:, 4].astype(int), PRESENT: present}
        rows |= {MASK: mask, "previous_action": previous, "reward": np.float32(reward_at(t))}
        tensors = {name: torch.tensor(one)[None, None, None] for name, one in rows.items()}
        outputs, state = runner.network(tensors, state)
        found.append(by_name(rows, outputs[runner.algorithm.output].numpy()[0, 0, 0]))
        previous = int(mask.argmax())
    return found


def check_outputs(commands):
    runner = load_policy(commands.run_dir, allow="audited_sets").runner
    episodes, used = (
        functools.cache(functools.partial(plain_outputs, runner)),
        read(commands, "used", USED),
    )
    plain = np.stack([episodes(copy, episode)[t] for (copy, episode, t), _ in used])
    for side in ("acted", "learned"):
        np.testing.assert_allclose([row[side] for _, row in used], plain, atol=1e-4, rtol=1e-4)
    both = (plain[:, :2] != 0).all(1)  # two items would show that they had changed places
    assert np.median(abs(np.diff(plain[both, :2]))) > 0.01


def case(*values, mark=pytest.mark.long):
    return pytest.param(*values, marks=mark)


@pytest.mark.parametrize(
    ("algorithm", "inference", "form"),
    [
        case("apex", "remote", "sequence", mark=pytest.mark.slow),
        case("r2d2", "local", "padded", mark=pytest.mark.slow),
        case("ppo", "local", "table", mark=pytest.mark.slow),
        case("apex", "local", "padded"),
        case("r2d2", "remote", "table"),
        case("ppo", "remote", "padded"),
        case("recurrent_ppo", "remote", "sequence"),
    ],
)
def test_items_actions_and_outputs_agree_in_any_order_and_room(
    commands, algorithm, inference, form
):
    train(commands, algorithm, form, FROZEN | {"actors.inference": inference})
    check_items(commands)
    check_actions(commands)
    check_outputs(commands)


@pytest.mark.parametrize(
    ("algorithm", "form"),
    [case("apex", "sequence"), case("r2d2", "table"), case("ppo", "padded")],
)
def test_several_shards_and_learners_get_whole_sets_and_resume(commands, algorithm, form):
    train(commands, algorithm, form, {"learner.count": 2, "replay.shards": 2})
    check_items(commands)
    check_actions(commands)
    before = {when for when, _ in read(commands, "taken", TAKEN)}
    for name in ("seen", "used"):
        (commands.folder / name).unlink()
    result = commands.invoke("resume", "run", f"stop.env_steps={2 * STEPS}")
    assert result.returncode == 0, result.stderr
    check_items(commands)
    check_actions(commands)
    restored = before & {when for when, _ in read(commands, "used", USED)}
    assert len(restored) > STEPS / 4 if algorithm != "ppo" else not restored
