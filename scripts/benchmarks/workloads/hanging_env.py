"""A wrapper that hangs on request, for the chaos benchmark."""

import os
import time
from pathlib import Path
from typing import Any

import gymnasium as gym


class Hanging(gym.Wrapper[Any, Any, Any, Any]):
    """Never returns from an episode's last step, once `folder` holds `hang-PID` for its process."""

    def __init__(self, env: gym.Env[Any, Any], folder: str) -> None:
        super().__init__(env)
        self._request = Path(folder, f"hang-{os.getpid()}")

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        while (result[2] or result[3]) and self._request.exists():
            time.sleep(3600)
        return result
