"""All that one replay process holds, which is also all that a snapshot holds."""

from ..configs.schema import Config
from ..core import seeds
from ..core.experience import Layout
from .footprint import byte_limit
from .limiter import RateLimiter
from .senders import Senders
from .table import Table


class Shard:
    """One replay process's state: its table, senders, rate limiter and random stream."""

    def __init__(self, config: Config, layout: Layout, index: int = 0) -> None:
        replay, learner = config.replay, config.learner
        self.rng = seeds.generator(config.seed, "replay", index)
        self.table = Table(
            layout,
            replay.shard_capacity,
            replay.alpha,
            replay.beta,
            self.rng,
            byte_limit(config, layout),
        )
        self.senders = Senders(self.table.blocks, config.actors.envs)
        # Room for a chunk or a request, so that both sides can work at once.
        slack = max(
            (replay.ratio or 0) * config.actors.envs * layout.block_length,
            learner.prefetch * learner.batch_size * layout.trained_steps,
        )
        self.limiter = RateLimiter(replay.ratio, replay.warmup, slack)
