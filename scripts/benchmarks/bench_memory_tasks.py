"""The `long-memory` preset on POPGym, beside its paper's best, and on a bit recalled much later."""

from timed_training import Task, run_table

# Morad et al. 2023: the best of 13 models under PPO, after 15 million steps.
PUBLISHED = {
    "RepeatPreviousEasy": 1,
    "RepeatPreviousMedium": 0.789,
    "RepeatPreviousHard": 0.191,
    "RepeatFirstEasy": 1,
    "RepeatFirstMedium": 1,
    "RepeatFirstHard": 0.94,
    "NoisyPositionOnlyCartPoleEasy": 0.995,
    "NoisyPositionOnlyCartPoleMedium": 0.642,
    "NoisyPositionOnlyCartPoleHard": 0.39,
    "MultiarmedBanditEasy": 0.62,
    "CountRecallEasy": 0.509,
    "AutoencodeEasy": -0.283,
}
NEARLY_PERFECT = 0.99


def long_memory(env: str, mark: float, seconds: float = 120, seeds: int = 1, *more: str) -> Task:
    """It stops early only at a perfect score, so that the table shows how far each task gets."""
    settings = (f"env.id={env}", "stop.eval_return=0.998", *more)
    return Task("long-memory", mark, seconds, seeds, settings, episodes=200, margin=9)


TASKS = {
    name: long_memory(f"popgym-{name}-v0", min(score, NEARLY_PERFECT))
    for name, score in PUBLISHED.items()
} | {
    # These two have a higher mark than the published one, and less time.
    "RepeatPreviousMedium": long_memory("popgym-RepeatPreviousMedium-v0", 0.95, 45, 3),
    "RepeatPreviousHard": long_memory("popgym-RepeatPreviousHard-v0", 0.95, 45, 3),
    "bit-after-200": long_memory("memory_length:MemoryLength", NEARLY_PERFECT),
    "bit-after-200-in-noise": long_memory(
        "memory_length:MemoryLength", NEARLY_PERFECT, 120, 1, "env.kwargs.noise=2"
    ),
}

if __name__ == "__main__":
    run_table("memory-tasks", __doc__ or "", TASKS)
