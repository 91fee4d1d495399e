"""Untrained policies for games with sides."""

from qtroupe.configs.loading import load_config
from support.policies import save
from support.rig import plan_of

SMALL = {"agent.network.hidden": [8], "actors.envs": 12}


def bids(**kwargs):
    return {"env.library": "pettingzoo", "env.id": "known_players:Bids", "env.kwargs": kwargs}


def as_arguments(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def untrained(folder, settings):
    """A policy file outside any run."""
    path = folder / "policy.safetensors"
    save(path, plan_of(load_config("self-play", SMALL | settings)))
    return path
