"""`replay.ratio` counts all steps of a batch, whatever share of them are demonstrations."""

import json

import pytest

from qtroupe.launch import train


@pytest.mark.parametrize(
    ("share", "shards"), [(0.99, 1), pytest.param(0.5, 2, marks=pytest.mark.long)]
)
@pytest.mark.slow
def test_the_share_leaves_the_updates_for_each_step_alone(tmp_path, share, shards):
    teacher = {"id": "project_envs:always", "kwargs": {"action": 1}}
    settings = {
        "env.id": "CartPole-v1",
        "start": {"demonstrations": teacher, "episodes": 2, "share": share},
        "replay": {"ratio": 2, "warmup": 200, "shards": shards},
        "learner": {"batch_size": 100, "prefetch": 1},
        "actors": {"count": shards, "envs": 2},
        "agent.network.hidden": [8],
        "evaluation.episodes": 1,
        "stop.env_steps": 3000,
    }
    summary = train(settings, run_dir=tmp_path, inline=True, quiet=True)
    assert 100 * summary.updates / summary.env_steps == pytest.approx(2, rel=0.1)
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    ratios = [line["replay_ratio"] for line in lines if "replay_ratio" in line]
    assert ratios[-1] == pytest.approx(2, rel=0.1)
