"""A wrapper that records training episodes in the same way for qtroupe and for a peer."""

import os
from pathlib import Path
from typing import Any

import gymnasium as gym


class EpisodeLog(gym.Wrapper):
    """Adds a line for each episode to its process's file: this copy's steps, and the return."""

    def __init__(self, env: gym.Env, folder: str) -> None:
        super().__init__(env)
        self._file, self._steps, self._return = Path(folder, f"{os.getpid()}.episodes"), 0, 0.0

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._return = 0.0
        return self.env.reset(**options)

    def step(self, action: Any) -> tuple[Any, ...]:
        _, reward, terminated, truncated, _ = result = self.env.step(action)
        self._steps, self._return = self._steps + 1, self._return + float(reward)
        if terminated or truncated:
            with self._file.open("a") as file:
                print(self._steps, self._return, file=file)
        return result


def read_episodes(folder: str) -> list[tuple[int, float]]:
    """Those of the process that played most, since a run's checks play a few too."""
    file = max(Path(folder).glob("*.episodes"), key=os.path.getsize)
    return [(int(at), float(score)) for at, score in map(str.split, file.read_text().splitlines())]
