"""Ape-X with an update that is slow on request, for the chaos benchmark."""

import os
import time
from pathlib import Path

from qtroupe.agents import ApeX, Loss, TrainingBatch


class SlowApeX(ApeX):
    """Takes the file `slow-PID` out of `folder`, and then `seconds` longer over one update."""

    class Options(ApeX.Options):
        folder: str = "."
        seconds: float = 0

    options: Options

    def loss(self, batch: TrainingBatch) -> Loss:
        request = Path(self.options.folder, f"slow-{os.getpid()}")
        if request.exists():
            request.unlink()
            time.sleep(self.options.seconds)
        return super().loss(batch)
