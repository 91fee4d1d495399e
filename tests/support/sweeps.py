"""A tiny config for sweeps, and their summaries."""

import json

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
