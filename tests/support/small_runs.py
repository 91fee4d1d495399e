"""Configs of small runs, and what such runs write."""

import json

from qtroupe.launch import train

QUICK = {
    "agent": {"network": {"hidden": [16], "lstm": 8}},
    "actors": {"envs": 4},
    "replay": {"warmup": 100},
    "learner": {"batch_size": 64},
    "evaluation": {"episodes": 4, "every": 500},
}
TEN_STEPS = QUICK | {"env": {"id": "known_envs:Forever-v0", "max_episode_steps": 10}}
ROLES = {("coordinator", 0), ("replay", 0), ("learner", 0), ("evaluator", 0), ("actor", 0)}


def faulty(fault, at=200):
    return QUICK | {"env": {"id": "known_envs:Faulty-v0", "kwargs": {"fault": fault, "at": at}}}


TINY = {
    "env": {"id": "known_envs:Forever-v0", "max_episode_steps": 5},
    "agent.network.hidden": [8],
    "actors.envs": 4,
    "replay.warmup": 50,
    "evaluation.episodes": 1,
    "stop.env_steps": 200,
}


def summaries(folder):
    return {
        path.parent.name: json.loads(path.read_text()) for path in folder.glob("*/summary.json")
    }


SMALL = {
    "env": {"id": "project_envs:Ledger-v0"},
    "agent.network.hidden": [8],
    "actors.envs": 4,
    "replay": {"warmup": 64, "ratio": 1},
    "learner.batch_size": 32,
    "evaluation": {"episodes": 6, "every": 200, "confirmation_episodes": 6},
    "stop.env_steps": 600,
}


def run(folder, overrides=(), **options):
    return train(SMALL, overrides, run_dir=folder, inline=True, quiet=True, **options)


def lines(folder, kind):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["kind"] == kind]
