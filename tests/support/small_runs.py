"""Configs of small runs."""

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
