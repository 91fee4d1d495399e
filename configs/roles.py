"""The keys of the roles that train: `actors`, `inference`, `replay` and `learner`."""

from typing import Annotated, Literal

from pydantic import Field

from .fields import (
    Bytes,
    Count,
    Device,
    Fraction,
    ImportPathField,
    Number,
    OptimizerName,
    Positive,
    Section,
    built_in,
    or_words,
)

_Updates = Annotated[Positive, Field(le=2**24)]


class ActorsConfig(Section):
    count: Annotated[Positive, Field(le=10_000)] = 1
    """Actor processes."""
    envs: Annotated[Positive, Field(le=16_384)] = 32
    """Environments that each actor steps with one forward pass."""
    workers: Annotated[Count, Field(ge=0, le=1024)] = 0
    """Processes that step each actor's environments, in a shared-memory pool. That pays for slow
    environments. 0 steps them in the actor. For Atari, these are the emulator's threads."""
    inference: Literal["local", "remote"] = "local"
    """With `remote`, actors hold no network and ask the inference servers."""
    exploration: ImportPathField | None = None
    """[Your own class](writing-an-algorithm.md#replacing-one-part), in place of epsilon-greedy
    exploration."""
    epsilon: Fraction = 0.4
    """Environment i of the run's N explores with probability epsilon^(1 + spread·i/(N−1))."""
    epsilon_spread: Annotated[Number, Field(ge=0)] = 7.0
    """How much the environments' epsilons differ. 0 gives every environment `epsilon`."""
    epsilon_decay_updates: Annotated[Count, Field(ge=0)] = 600
    """Updates over which a floor under all epsilons falls from 1 to 0. 0 is no floor."""
    hold: Annotated[Positive, Field(le=10_000)] = 100
    """An exploring action is [held](algorithms.md#options) for k steps, up to this many, with
    probability ∝ 1/k². 1 is plain epsilon-greedy."""
    patience: Positive | None = None
    """Steps of an episode without any reward, after which an environment explores with at least
    half of `epsilon`, since its greedy policy may be in a loop. `null` is no limit."""
    redraw_epsilon: bool = False
    """Each player draws one of the run's epsilons for each episode. Otherwise each environment
    keeps its own."""
    stagger: bool = True
    """Where episodes last over 1,000 steps, truncates some early ones in training, to
    [spread the environments](algorithms.md#time-series) over an episode's length."""


class InferenceConfig(Section):
    count: Annotated[Positive, Field(le=256)] = 1
    """Inference servers, if `actors.inference` is `remote`. Actors are dealt out in turn."""
    batch_size: Annotated[Positive, Field(le=1_000_000)] = 1024
    """The most observations in one forward pass. An actor's request is never split."""
    max_wait: Annotated[Number, Field(ge=0, le=1)] = 0.002
    """Seconds that a request may wait for others to join its batch."""
    device: Device = "auto"
    """`auto`, `cpu`, `cuda`, `cuda:N` or `mps`. `auto` takes a CUDA GPU that works, if any."""
    threads: Annotated[Positive, Field(le=1024)] = 1
    """CPU threads of each server."""


class ReplayConfig(Section):
    capacity: Annotated[Positive, Field(le=2_000_000_000)] = 200_000
    """Environment steps kept, for any algorithm. The oldest leave first."""
    max_bytes: Bytes | None = None
    """A hard bound on what all shards store, as a number or like `4 GiB`. The oldest steps leave
    early to keep it."""
    warmup: Positive = 1000
    """Environment steps collected before the first update."""
    ratio: Annotated[Number, Field(gt=0)] | None = 8.0
    """Steps trained on per step collected. `null` lets both sides run freely."""
    max_ratio: Annotated[Number, Field(gt=0)] | None = None
    """Up to this ratio, the learner [trains on instead of waiting](algorithms.md#the-replay-ratio)
    for the actors. `null` is the same as `ratio`, as in every inline run."""
    alpha: Fraction = 0.6
    """Items are drawn in proportion to priority^alpha. 0 is uniform sampling."""
    beta: Fraction = 0.4
    """Exponent of the importance weights. 1 undoes the bias of prioritized sampling."""
    block_length: Annotated[Positive, Field(le=10_000)] | None = None
    """Consecutive observations of one environment that are shipped and compressed together. Long
    blocks of images save memory, and short ones save decoding. `null` is 16, or for transitions
    as many as fit 256 KiB of images if that is fewer."""
    compression: Literal["zstd", "lz4"] = "zstd"
    """How [blocks of images](environments.md#images) are compressed. With `lz4`,
    transitions decode faster and take more memory."""
    shards: Annotated[Positive, Field(le=256)] = 1
    """Replay servers. They share the capacity equally, and actors are dealt out to them in turn."""

    @property
    def shard_capacity(self) -> int:
        return -(-self.capacity // self.shards)


class LearnerConfig(Section):
    count: Annotated[Positive, Field(le=256)] = 1
    """Learner processes. Each takes an equal part of every batch."""
    batch_size: Annotated[Positive, Field(le=1_000_000)] = 256
    """Transitions or sequences in an update. With rollouts, it counts steps."""
    optimizer: OptimizerName = built_in("adam")
    """`adam`, `soap`, `adamw`, `rmsprop`, `sgd`, or [any torch
    optimiser](writing-an-algorithm.md#replacing-one-part)."""
    lr: Annotated[Number, Field(ge=0)] = 6e-4
    """The learning rate."""
    lr_decay_updates: Annotated[_Updates | Literal["auto"] | None, or_words(_Updates, "auto")] = (
        None
    )
    """Updates over which the rate falls to `lr_final`. `null` keeps it constant. With `auto`, it
    [falls as the run uses up](algorithms.md#the-learning-rate) `stop.env_steps` or
    `stop.seconds`."""
    lr_schedule: Literal["linear", "cosine"] = "linear"
    """The shape of the learning rate's decay: `linear`, or `cosine` for half a wave."""
    lr_warmup_updates: Annotated[Count, Field(ge=0, le=2**24)] = 0
    """Updates over which the rate rises linearly from 0 to `lr`, before any fall begins."""
    lr_final: Annotated[Number, Field(ge=0)] = 1e-5
    """The learning rate after its decay."""
    adam_eps: Annotated[Number, Field(gt=0)] = 1e-8
    """Adam's ε, and that of any other optimiser with an `eps`."""
    max_grad_norm: Annotated[Number, Field(gt=0)] | None = 10.0
    """Each optimiser's gradients are scaled down to this norm. `null` leaves them alone."""
    target_every: Positive = 15
    """Updates between copies to the target network."""
    soft_target: bool = True
    """Moves the target network 1/`target_every` of the way at each update, in place of copies."""
    publish_every: Positive = 10
    """Updates between versions of the weights that actors get."""
    relays: Annotated[Count, Field(ge=0, le=256)] | None = None
    """[Processes that pass the weights on](cluster.md#relays), so that the learner sends each
    version once. `null` is one for each 256 actors that hold a network, and none for up to 8."""
    prefetch: Annotated[Positive, Field(le=64)] = 4
    """Batches that are asked of replay ahead of their use. From 8 up, one shard is asked for them
    in two overlapping requests, which a fast learner needs."""
    device: Device = "auto"
    """`auto`, `cpu`, `cuda`, `cuda:N` or `mps`. `auto` takes a CUDA GPU that works, if any."""
    threads: Annotated[Positive, Field(le=1024)] | None = None
    """CPU threads. `null` takes what the other roles leave, if the network can use them, and tries
    more while the run goes."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The precision of the convolutions and dense layers. `auto` takes `bfloat16` for images of
    bytes or booleans, [if that is faster](speed.md#the-learner).
    Weights, the core, outputs and targets stay `float32`."""
    cuda_graphs: bool = True
    """Replay each update as one [graph](speed.md#graphs), on CUDA or on a CPU, if there is one
    learner and the algorithm allows it."""
