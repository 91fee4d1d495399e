"""The `explore` preset on sparse rewards, with its bonus and, as a control, without."""

import dataclasses

from timed_training import Task, run_table


def explore(env: str, mark: float, goal: float, seconds: float, seeds: int = 1, *more: str) -> Task:
    """It stops at a `goal` above the mark, since a run's own scores are of fewer episodes."""
    settings = (f"env.id={env}", f"stop.eval_return={goal}", *more)
    return Task("explore", mark, seconds, seeds, settings, episodes=200, margin=12)


def without_bonus(task: Task) -> Task:
    settings = (*task.overrides, "algorithm.kwargs.bonus=0")
    return dataclasses.replace(task, overrides=settings, seeds=1, should_reach=False)


SPARSE = {
    "doorkey-8x8": explore("MiniGrid-DoorKey-8x8-v0", 0.95, 0.968, 90, 3),
    "multiroom-n4-s5": explore("MiniGrid-MultiRoom-N4-S5-v1", 0.6, 0.65, 180),
    "keycorridor-s3r2": explore("MiniGrid-KeyCorridorS3R2-v0", 0.85, 0.89, 300),
    "keycorridor-s3r3": explore("MiniGrid-KeyCorridorS3R3-v0", 0.8, 0.85, 900),
    "deep-sea-20": explore("hard_exploration:DeepSea", 0.98, 0.98, 120, 3),
}
TASKS = SPARSE | {
    "cartpole": explore("CartPole-v1", 475, 490, 120),
    "noisy-maze": explore("hard_exploration:NoisyMaze", 0.99, 0.99, 120),
    "noise-everywhere": explore(
        "hard_exploration:NoisyMaze", 0.99, 0.99, 120, 1, "env.kwargs.always=true"
    ),
}
HELD_OUT = {  # no setting was tried on these, and their marks only say when to stop
    "unlock-pickup": explore("MiniGrid-UnlockPickup-v0", 0.8, 0.88, 120),
    "obstructed-maze-1dlh": explore("MiniGrid-ObstructedMaze-1Dlh-v0", 0.8, 0.88, 120),
    "mountain-car": explore("MountainCar-v0", -140, -125, 90),
}
TASKS |= HELD_OUT | {f"{name}-off": without_bonus(task) for name, task in SPARSE.items()}

if __name__ == "__main__":
    run_table("exploration", __doc__ or "", TASKS)
