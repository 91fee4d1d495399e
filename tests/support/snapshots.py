"""Snapshot series in a test's folder."""

import dataclasses
from pathlib import Path

from qtroupe.configs.loading import load_config
from qtroupe.replay.shard import Shard
from qtroupe.replay.snapshots import Snapshots
from qtroupe.storage.archive import ArchiveSeries
from qtroupe.storage.upgrade import Format
from support.rig import contents
from support.served import LAYOUT, chunk


def series(folder, stem="snapshot", run_id="run", version=2):
    return ArchiveSeries(Path(folder), Format(stem, version), run_id, keep=2)


class Stored:
    """A shard of endless counting streams, with its snapshots."""

    def __init__(self, folder, capacity=40, layout=LAYOUT, every=0, ratio=8, alpha=0.6):
        tree = {"env.id": "any", "actors.envs": 1, "learner.batch_size": 1, "replay.warmup": 1}
        replay = {"capacity": capacity, "ratio": ratio, "alpha": alpha}
        config = load_config(tree | {"replay": replay})
        self.folder, self.snapshots = Path(folder), Snapshots(series(folder), every)
        self.shard = self.snapshots.restore(lambda: Shard(config, layout))

    def insert(self, slot=0, blocks=1, **changes):
        sender = self.shard.sender(slot, f"actor {slot}")
        for _ in range(blocks):
            sender.stored += 1
            block = chunk(sender.stored, self.shard.rng.random(4))
            block = dataclasses.replace(
                block, **{"rows": {"row": block.rows["row"] + 1000 * slot}} | changes
            )
            self.shard.limiter.collected += self.shard.table.insert(sender.streams, block)

    def save(self):
        self.snapshots.save(self.shard)
        return contents(self.shard)

    def reopen(self, **options):
        self.snapshots.close()
        return Stored(self.folder, **options)

    def pieces(self):
        return {path.name: path.stat().st_size for path in self.folder.glob("piece-*")}
