"""The fuzzers' first inputs: the messages and archives of three short runs on small images."""

import collections
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
from fuzz_archives import RUN_ID
from fuzz_messages import ENVS, LAYOUTS, join_frames

from qtroupe.core.experience import Layout
from qtroupe.launch import train
from qtroupe.protocol import codec
from qtroupe.protocol.messages import Message
from qtroupe.roles.place import Place
from qtroupe.storage.archive import Archive, ArchiveSeries
from qtroupe.storage.upgrade import Format

_OF_EACH_KIND = 3
_SMALL = {
    "env": {"id": "fuzz_seeds:Dots", "frame_stack": 2},
    "agent.network": {"hidden": [4], "conv": [], "lstm": 2},
    "actors.envs": ENVS,
    "replay": {"warmup": 32, "capacity": 128, "block_length": 4},
    "learner": {"batch_size": 3, "prefetch": 1},
    "evaluation": {"episodes": 1, "envs": 1},
    "stop.env_steps": 200,
}
_RUNS = [
    ["algorithm=apex", "agent.n_step=2"],
    ["algorithm=r2d2", "agent.sequence_length=4", "agent.burn_in=2", "actors.inference=remote"],
    [
        *("algorithm=recurrent_ppo", "agent.network.core=gru", "learner.batch_size=16"),
        *("agent.rollout_length=8", "agent.sequence_length=4", "actors.inference=remote"),
    ],
]


class Dots(gym.Env):
    """A dot that crosses a small image in one episode."""

    observation_space = gym.spaces.Box(0, 255, (6, 6), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
        self._place = 0
        return np.zeros((6, 6), np.uint8), {}

    def step(self, action: int) -> tuple[Any, ...]:
        self._place += 1 + action
        image = np.zeros((6, 6), np.uint8)
        image.flat[self._place] = 255
        return image, float(action), self._place > 12, False, {}


def write_seeds(folder: Path) -> None:
    """Fills `messages/` and `archives/`, and writes the runs' layouts beside them."""
    runs = [_record(overrides) for overrides in _RUNS]
    series = ArchiveSeries(folder / "archives", Format("seed", 2), RUN_ID, keep=1000)
    (folder / "layouts.json").write_bytes(LAYOUTS.dump_json([layout for layout, _, _ in runs]))
    (folder / "messages").mkdir()
    for run, (_, messages, archives) in enumerate(runs):
        for archive in archives:
            series.add(archive)
        for kind, encoded in messages.items():
            for number, frames in enumerate([encoded[0], *encoded[1 - _OF_EACH_KIND :]]):
                (folder / "messages" / f"{kind}-{run}-{number}").write_bytes(
                    join_frames(run, frames)
                )
    series.close()


def _record(overrides: list[str]) -> tuple[Layout, dict[str, list[list[bytes]]], list[Archive]]:
    """Trains, and returns the layout, what was sent by its kind, and what was stored."""
    messages, archives = collections.defaultdict(list), {}
    real_encode, real_write = codec.encode, ArchiveSeries.write

    def encode(message: Message, request_id: int) -> list[codec.Frame]:
        frames = real_encode(message, request_id)
        messages[type(message).__name__].append([bytes(frame) for frame in frames])
        return frames

    def write(series: ArchiveSeries, path: Path, archive: Archive) -> None:
        real_write(series, path, archive)
        archives[path.name.partition("-")[0]] = series.read(path)

    start = Place.__init__
    with (
        tempfile.TemporaryDirectory() as run_dir,
        mock.patch.object(codec, "encode", encode),
        mock.patch.object(ArchiveSeries, "write", write),
        mock.patch.object(Place, "__init__", autospec=True, side_effect=start) as started,
    ):
        train(_SMALL, overrides, run_dir=run_dir, inline=True, quiet=True)
    return started.call_args.args[1].layout, messages, list(archives.values())
