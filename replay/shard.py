"""All that one replay process holds, which is also all that a snapshot holds."""

import math
from collections import deque
from dataclasses import dataclass

from ..configs.schema import Config
from ..core import seeds
from ..core.experience import Layout
from ..protocol.codec import SupersededError
from .blocks import Streams
from .footprint import reserve_bytes
from .table import Table

_UNLIMITED = 1e15


class RateLimiter:
    """Says when actors may insert and the learner may sample, to hold the replay ratio.

    Each side looks only at the balance so far, never at the size of its next move. The learner may
    go while it is not ahead, and actors until they are `slack` ahead. These overlap, so one side
    can always go, whatever the sizes of batches, blocks and the warm-up.

    Each collected step also adds `bonus` steps to `spare`, for a learner that owes nothing. Steps
    paid from there count as `extra`, and not as `trained`, so they are no credit for the actors.
    `spare` holds at most the slack and the bonus of `burst` steps, so it does not pile up unused.
    """

    def __init__(
        self, ratio: float | None, warmup: int, slack: float, bonus: float = 0, burst: int = 0
    ) -> None:
        self.collected = 0
        self.trained = self._trained_before = 0
        self.ratio, self._warmup, self._slack = ratio, warmup, slack
        self.spare, self.extra = 0.0, 0
        self._bonus, self._burst = bonus, burst

    @property
    def warm(self) -> bool:
        """Whether the warm-up's steps have been collected."""
        return self.collected >= self._warmup

    @property
    def owed(self) -> float:
        """Steps that the learner has yet to train on. With no ratio, it is never done."""
        return _UNLIMITED if self.ratio is None else self.ratio * self.collected - self.trained

    @property
    def may_insert(self) -> bool:
        # One of several shards is trained on before it has filled the whole warm-up by itself.
        filling = not self.warm and self.trained + self.extra == self._trained_before
        return self.ratio is None or filling or self.owed <= self._slack

    @property
    def may_sample(self) -> bool:
        return self.warm and self.owed >= 0

    def count_collected(self, steps: int) -> None:
        self.collected += steps
        self.spare += self._bonus * steps
        self._spend_spare()
        self.spare = min(self.spare, self._bonus * self._burst + self._slack)

    def count_trained(self, steps: int) -> None:
        self.trained += steps
        self._spend_spare()

    def _spend_spare(self) -> None:
        extra = min(math.ceil(max(0, -self.owed)), int(self.spare))
        self.trained -= extra
        self.extra += extra
        self.spare -= extra

    def restore(self, collected: int, trained: int, ratio: float | None) -> None:
        """Takes on earlier totals. What was owed at another `ratio` is written off."""
        self.collected, self.trained = collected, trained
        if trained and self.ratio not in (None, ratio):
            self.trained += round(self.owed)
        self._trained_before = self.trained  # a resume may have a longer warm-up to fill


@dataclass
class Sender:
    """The actor process that holds a slot, by which resent chunks and replaced actors show."""

    incarnation: str
    streams: Streams
    stored: int = -1  # the number of its newest stored chunk


class Shard:
    """One replay process's state: its table, senders, rate limiter and random stream.

    `replay.max_ratio` applies only if the run may be `timed`, that is, depend on the roles' speeds.
    `usual` is the plan's `usual_layout`, where that differs.
    """

    def __init__(
        self,
        config: Config,
        layout: Layout,
        index: int = 0,
        timed: bool = False,
        usual: Layout | None = None,
    ) -> None:
        replay, learner = config.replay, config.learner
        self.rng = seeds.generator(config.seed, "replay", index)
        max_bytes = replay.max_bytes // replay.shards if replay.max_bytes else math.inf
        limit = max_bytes, reserve_bytes(config, usual or layout)
        self.table = Table(
            layout, replay.shard_capacity, replay.alpha, replay.beta, self.rng, *limit
        )
        self.senders: dict[int, Sender] = {}  # by the actor's slot
        self._replaced: deque[tuple[int, str]] = deque(maxlen=16 * config.actors.count)
        self._envs, self._depth = config.actors.envs, layout.depth
        # Room for a chunk or a request, so that both sides can work at once.
        slack = max(
            (replay.ratio or 0) * config.actors.envs * layout.block_length,
            learner.prefetch * learner.batch_size * layout.trained_steps,
        )
        bonus = (
            replay.max_ratio - replay.ratio if timed and replay.max_ratio and replay.ratio else 0
        )
        # The most steps that may arrive at once: a chunk from each of this shard's actors.
        envs = math.ceil(config.actors.count / replay.shards) * config.actors.envs
        burst = envs * (layout.block_length + layout.trained_steps)
        self.limiter = RateLimiter(replay.ratio, replay.warmup, slack, bonus, burst)

    def sender(self, slot: int, incarnation: str) -> Sender:
        """A process's `Sender`. A new one takes the slot over, and a replaced one is refused."""
        former = self.senders.get(slot)
        if former and former.incarnation == incarnation:
            return former
        if (slot, incarnation) in self._replaced:
            raise SupersededError(f"actor slot {slot} has gone to a newer process")
        if former:
            self._replaced.append((slot, former.incarnation))
            self.forget(slot)
        self.senders[slot] = Sender(incarnation, Streams(self._envs, self._depth))
        return self.senders[slot]

    def forget(self, slot: int) -> None:
        """Frees the blocks that were kept for a slot's next records."""
        self.table.blocks.drop(self.senders.pop(slot).streams.recent)
