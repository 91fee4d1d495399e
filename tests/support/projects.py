"""Short runs of the project's environments, and their logged lines."""

import json

from qtroupe.launch import train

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
