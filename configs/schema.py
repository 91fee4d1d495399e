"""The configuration's keys, each with its type, range, default and description."""

import operator
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from ..core.errors import suggest
from ..core.figures import MAX_NAMES
from ..core.spec import MASK_CHOICES
from .cluster import ClusterConfig
from .fields import (
    AlgorithmName,
    Bytes,
    CoreName,
    Count,
    Demonstrations,
    Device,
    FigureName,
    Fraction,
    ImportPathField,
    Number,
    OptimizerName,
    Positive,
    Section,
    explain,
    or_words,
)
from .import_paths import ImportPath
from .self_play import Contestant, SelfPlayConfig, function_paths
from .sets import WHOLE, Sets

_TRAINING_PARTS = ("actors.exploration", "learner.optimizer")  # which playing never runs
# The keys that name a part of the agent, as `NAME` or as `{id: NAME, kwargs: {…}}`.
AGENT_PARTS = (
    "algorithm",
    "agent.network.encoder",
    "agent.network.core",
    "agent.network.head",
    *_TRAINING_PARTS,
)
# What `env.single_copy` needs. Its actor scores with a network of its own, on the same game.
_SINGLE_COPY = {"actors.count": 1, "actors.inference": "local", "team.other_play": False}
_EVALUATION_KEYS = (  # of `env`, that may differ for evaluation
    *("id", "kwargs", "wrappers", "fields", "sets", "mask", "max_episode_steps"),
    *("native", "metrics", "sticky_actions"),
)
_Convolutions = tuple[tuple[Positive, Positive, Positive], ...]
_Sides = tuple[tuple[Annotated[Count, Field(ge=0)] | str, ...], ...]
_Updates = Annotated[Positive, Field(le=2**24)]
_READERS_OF_LEARNER, _READERS_PER_RELAY = 8, 256  # of the weights, at most


def _built_in(name: str) -> Any:
    return Field(default=name, validate_default=True)


class EnvConfig(Section):
    id: Annotated[str, Field(min_length=1)]
    """The environment's id in its library. `my_module:MyEnv-v0` imports `my_module` first, and
    `my_module:make_env` may name a function or class that makes it."""
    library: Literal["gymnasium", "pettingzoo", "openspiel"] = "gymnasium"
    """Where the environment comes from: `gymnasium`, or for [a team of players](teams.md) or
    [a game with sides](self-play.md), `pettingzoo` or `openspiel`."""
    sides: Annotated[_Sides | Literal["auto"] | None, or_words(_Sides, "auto")] = None
    """[Who plays with whom](self-play.md#sides), as lists of seats or of their names. `auto` finds
    them. So does `null`, but only in a competitive game, and any other is played by one team."""
    kwargs: dict[str, Any] = Field(default={})
    """Arguments for the environment's constructor."""
    wrappers: tuple[ImportPathField, ...] = ()
    """[Classes or functions](environments.md#wrappers) that wrap the environment, innermost
    first."""
    fields: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """The keys of a `Dict` observation that the agent sees. `null` is all."""
    sets: Sets = Field(default={})
    """[Fields whose rows are items](sets.md), as in `{jobs: {pick: true}}`. A `Sequence` is a set
    in any case. A bare observation is called `observation`."""
    mask: Annotated[str, Field(pattern=f"^({MASK_CHOICES})$")] | None = "auto"
    """Where [the legal actions](environments.md#masks) are: `auto`, `later`, `info.KEY`,
    `observation.KEY` or `env.METHOD`. With `:flags` after it, a key of `info` or a method never
    lists the actions. `null` uses no mask."""
    max_episode_steps: Positive | None = None
    """Truncates episodes at this length. `null` keeps the environment's own limit."""
    native: bool = True
    """Use the environment's own vector implementation where it has one. For Atari, it also
    preprocesses the frames."""
    frame_stack: Annotated[Positive, Field(le=64)] | None = None
    """Frames of each image that the network sees at once, or whole observations if there is no
    image. `null` is 4 for Atari, and else 1."""
    metrics: Annotated[
        dict[FigureName, Literal["last", "sum", "mean"]], Field(max_length=MAX_NAMES // 2)
    ] = Field(default={})
    """How [a number in `info`](metrics.md#figures-from-info) becomes an episode's figure: `sum` or
    `mean` over the steps. All others count with their `last` value."""
    sticky_actions: bool | None = None
    """Whether each frame repeats the action before with probability 0.25 (Atari). `null`
    follows the id: `ALE/…-v5` has them."""
    life_loss: Literal["ignore", "terminal"] = "ignore"
    """With `terminal`, a lost life ends the episode that is learned from (Atari). The game goes on,
    and scores are whole games either way."""
    on_error: Literal["stop", "restart"] = "stop"
    """When an environment raises or gives a bad value: `stop` the run, or `restart` its process."""
    single_copy: bool = False
    """Set it for [a simulator of which only one copy can exist](environments.md#only-one-copy). The
    one actor also evaluates, and `actors.envs` and `evaluation.envs` become 1."""
    index_kwarg: Annotated[str, Field(min_length=1)] | None = None
    """An argument, such as `port`, in which each copy gets [an index of its
    own](environments.md#a-port-for-each-copy), added to any value that it has in `env.kwargs`."""

    @property
    def limits_copies(self) -> bool:
        """Whether copies cannot be opened at will."""
        return self.single_copy or self.index_kwarg is not None

    def for_evaluation(self, own: dict[str, Any]) -> "EnvConfig":
        """A copy with evaluation's `own` keys. A `ValueError` names any that is wrong."""
        for name in [name for name in own if name not in _EVALUATION_KEYS]:
            raise ValueError(
                f"evaluation.env.{name}: is no key that may differ for evaluation."
                f"{suggest(name, _EVALUATION_KEYS)} Those are {', '.join(_EVALUATION_KEYS)}."
            )
        settings = _merged(self.model_dump(), own)
        try:  # a mask's `null` is not its default
            return self.model_validate({"mask": None} | settings)
        except ValidationError as error:
            raise ValueError(explain(error, "evaluation.env.")) from None

    @model_validator(mode="after")
    def _sets_are_among_fields(self) -> Self:
        for name, one in self.sets.items() if self.fields else ():
            for part in (name, *one.fields):
                if {part, part.partition("/")[0]}.isdisjoint((*(self.fields or ()), WHOLE)):
                    raise ValueError(f"env.fields: leaves out {part}, which env.sets names")
        return self

    @model_validator(mode="after")
    def _index_can_be_added(self) -> Self:
        name = self.index_kwarg
        if name and type(first := self.kwargs.get(name, 0)) is not int:
            raise ValueError(
                f"env.kwargs.{name}: should be a whole number, to which env.index_kwarg adds each "
                f"copy's index (got {first!r})"
            )
        return self


def _merged(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """Merges by key at every depth. A `null` above takes its key out."""
    merged = dict(below)
    for key, value in above.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict) and isinstance(below.get(key), dict):
            merged[key] = _merged(below[key], value)
        else:
            merged[key] = value
    return merged


class NetworkConfig(Section):
    hidden: Annotated[tuple[Annotated[Positive, Field(le=65536)], ...], Field(max_length=64)] = (
        128,
        128,
    )
    """Widths of the fully connected layers that follow the encoders."""
    item_hidden: Annotated[
        tuple[Annotated[Positive, Field(le=65536)], ...], Field(min_length=1, max_length=64)
    ] = (48, 48)
    """Widths of the layers that encode each item of [a set](sets.md)."""
    encoder: ImportPathField | None = None
    """[Your own module](writing-an-algorithm.md#replacing-one-part), in place of the built-in
    encoders."""
    conv: Annotated[
        _Convolutions | Literal["light", "wide"] | None, or_words(_Convolutions, "light", "wide")
    ] = None
    """`[channels, kernel, stride]` of each convolution over images, or [a kind that fits itself to
    their size](algorithms.md#networks): `light`, `wide`, or `null` for the papers' own. `[]`
    flattens images instead."""
    core: CoreName | None = _built_in("lstm")
    """The memory of an algorithm that learns from sequences: `lstm`, `gru`, [`attention`, `linear`
    or `hybrid`](algorithms.md#long-memory), [your own
    module](writing-an-algorithm.md#replacing-one-part), or `null` for none."""
    head: ImportPathField | None = None
    """[Your own module](writing-an-algorithm.md#replacing-one-part), in place of the dueling
    head."""
    lstm: Annotated[Positive, Field(le=65536)] = 64
    """The size of a built-in memory core, of any kind."""
    lstm_layers: Annotated[Positive, Field(le=16)] = 1
    """The number of layers in a built-in memory core."""
    normalize_inputs: bool = True
    """[Standardise](algorithms.md#scales) numeric observations with running statistics, which are
    part of the weights."""
    calendar: bool = True
    """Read an observation's [timestamp](algorithms.md#time-series) as the time of day, week and
    year. As a plain number, no later date would be like any that was trained on."""
    egocentric: bool = False
    """For grids on which the agent is one cell: the network finds its channel in the first batch,
    also gets [a window around it](algorithms.md#networks), and has no convolutions. It gives way
    to `conv` and `encoder`."""
    focus_channel: Annotated[Count, Field(ge=0)] | None = None
    """Like `egocentric`, but names the channel that marks the agent's cell."""
    focus_radius: Annotated[Positive, Field(le=64)] = 4
    """Cells from the centre of the window around the agent to its edge."""
    layer_norm: bool = True
    """Normalise each fully connected layer."""
    subtract_background: bool = False
    """Subtract from each image the median of the first batch, pixel by pixel. Helps where small
    objects move on a fixed screen."""
    output_scale: Annotated[Number, Field(gt=0)] | None = None
    """Multiplies the network's output, and should be near the size of the Q-values. `null`
    [follows the rewards](algorithms.md#scales), and measures the loss in that unit too."""
    scale_factor: Annotated[Number, Field(gt=0)] = 1.0
    """Multiplies the automatic `output_scale`. Below 1, values take longer to grow, and small
    differences between actions are resolved better, as with steady costs."""


class AgentConfig(Section):
    gamma: Fraction = 0.99
    """Discount per step."""
    gamma_warmup: Annotated[Number, Field(ge=0)] = 0.0
    """[The horizon](algorithms.md#the-horizon) 1/(1−γ) starts at 30 steps, and takes this many
    updates to grow by one, until it is that of `gamma`. With 0, `gamma` holds from the start."""
    n_step: Annotated[Positive, Field(le=1000)] = 5
    """Rewards in each target before it bootstraps."""
    trace: Fraction = 0.0
    """λ of [Peng's Q(λ)](algorithms.md#options), for sequences: the share of each next value that
    gives way to what really followed. 0 is plain n-step targets."""
    reward_clip: Annotated[Number, Field(gt=0)] | None = None
    """The agent learns from rewards that are clipped to ± this. Scores are never clipped."""
    value_rescaling: bool = False
    """Learn h(Q), with h(x) = sign(x)(√(|x|+1) − 1) + 0.001x. Helps with large returns."""
    loss: Literal["huber", "squared"] = "huber"
    """Loss on the TD error. Huber is linear beyond an error of 1, or of the automatic
    `agent.network.output_scale`."""
    action_gap: Annotated[Fraction, Field(lt=1)] = 0.0
    """α of [advantage learning](algorithms.md#options). The best action keeps its value, and the
    gaps to the others grow by 1/(1−α), so that errors change the greedy choice less often."""
    action_gap_limit: Annotated[Number, Field(gt=0)] | None = None
    """The gap up to which `action_gap` widens, in units of the output scale. A network would
    otherwise spend itself on the gaps that are obvious anyway. `null` is no limit."""
    double_q: bool = True
    """The online network chooses the next action, and the target network values it. Otherwise the
    target network does both, which spares an update on transitions one pass of five."""
    time_baseline: Annotated[Fraction, Field(lt=1)] = 0.0
    """The share of [the errors that the time alone explains](algorithms.md#time-series) which the
    learner leaves out, such as those of an unseen end, or of a recorded year's weather."""
    munchausen: Annotated[Fraction, Field(lt=1)] = 0.0
    """α of [Munchausen targets](algorithms.md#options), usually 0.9. They widen the gaps between
    actions, so Q-values are no longer expected returns."""
    munchausen_temperature: Annotated[Number, Field(gt=0)] = 0.03
    """The temperature τ of Munchausen targets, in units of reward."""
    sequence_length: Annotated[Positive, Field(le=10_000)] = 16
    """Trained steps in a sequence, without the burn-in."""
    burn_in: Annotated[Count, Field(ge=0, le=10_000)] = 4
    """Steps before a sequence that only warm up the recurrent state."""
    stride: Positive | None = None
    """Steps between the starts of sequences. `null` is half of `sequence_length`."""
    priority_eta: Fraction = 0.9
    """A sequence's priority is η·max + (1−η)·mean of its errors."""
    rollout_length: Annotated[Positive, Field(le=100_000)] = 64
    """Steps of each environment in [a rollout](on-policy.md#rollouts)."""
    rollout_mode: Literal["strict", "overlapped", "free"] = "overlapped"
    """Which weights make a rollout. `strict`: those that train on it, so the actors and the learner
    take turns. `overlapped`: those of the round before, so both work at once. `free`: the newest,
    and no actor waits for another."""
    bins: Annotated[Count, Field(ge=2, le=1024)] = 11
    """Evenly spaced values that Q-learning chooses among in each dimension of a `Box` action."""
    joint_limit: Annotated[Positive, Field(le=2**20)] = 256
    """The most combinations of choices that get [a Q-value each](algorithms.md#other-actions). In a
    larger space, each dimension has its own."""
    network: NetworkConfig = NetworkConfig()

    @property
    def sequence_stride(self) -> int:
        return self.stride or max(1, self.sequence_length // 2)


class TeamConfig(Section):
    method: Literal["independent", "vdn"] = "independent"
    """`independent` players each learn their own return. With `vdn`, the sum of their Q-values
    learns the team's. All players share the weights either way."""
    average_rewards: bool = False
    """Give each player the mean of all players' rewards. `vdn` needs that where they differ."""
    show_seat: bool = True
    """Tell the network which player it is."""
    sad: bool = False
    """Show the players the greedy move of whoever moved last, even if it explored (Simplified
    Action Decoder). For games with turns, whose moves are public."""
    auxiliary_weight: Annotated[Number, Field(ge=0)] = 0.0
    """Weight of the loss for guessing whether one's own cards are playable or useless (Hanabi)."""
    card_beliefs: bool = False
    """The network counts cards: from a player's own observation, it works out what each card may
    be, and whether it is playable, useless or the last of its kind (Hanabi)."""
    other_play: bool = False
    """Permute the colours for each player and episode of training (Hanabi)."""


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
    optimizer: OptimizerName = _built_in("adam")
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


class EvaluationConfig(Section):
    episodes: Annotated[Positive, Field(le=1_000_000)] = 32
    """Episodes in an evaluation. All points of the curve use the same seeds, so they compare
    fairly. The best policy's [reported score](metrics.md#reported-scores) uses other seeds."""
    confirmation_episodes: Annotated[Positive, Field(le=10_000)] = 100
    """Fresh episodes that must confirm a score which reaches `stop.eval_return`."""
    envs: Annotated[Positive, Field(le=16_384)] = 32
    """Episodes played at once."""
    schedule: Literal["budget", "grid"] = "budget"
    """[When scores are made](metrics.md#when-scores-are-made): as the `budget` of CPU time allows,
    or on a `grid`, at each multiple of `evaluation.every`, even if training must wait. It is `grid`
    where your own file or command sets `evaluation.every`, and in a sweep with `stop.env_steps`."""
    every: Positive = 5000
    """Environment steps between evaluations. Under `budget` there may be more, since the evaluator
    [rests](metrics.md#when-scores-are-made) after each."""
    cpu_share: Annotated[Number, Field(gt=0, le=1)] | None = 0.05
    """The share of the host's CPUs [that evaluations may take](metrics.md#when-scores-are-made), or
    four times as much near a goal in `stop`. `null` is no bound. A grid and an inline run have no
    bound."""
    epsilon: Fraction = 0.0
    """Probability of a random legal action in evaluation."""
    time_limit: Positive | None = None
    """Cuts the episodes of a run's own evaluations at this length, to save time. `qtroupe eval`
    plays them whole."""
    max_steps: Positive = 10_000
    """Where an episode is cut in an environment that has no time limit."""
    env: dict[str, Any] = Field(default={})
    """Keys of `env` that differ [for evaluation](metrics.md#an-environment-for-evaluation), such
    as `{wrappers: []}`. Its `kwargs` and `metrics` are merged by key."""
    metric: FigureName | None = None
    """[A figure from `info`](metrics.md#choosing-the-best-policy), such as `is_success`, that
    chooses the best policy. `null` is the return."""
    lower_is_better: bool = False
    """Set it if `evaluation.metric` is a cost."""
    opponents: Annotated[tuple[Contestant, ...], Field(min_length=1, max_length=16)] = ("random",)
    """[The players](self-play.md#players) against which a game with sides is scored."""


class StartConfig(Section):
    weights: Annotated[str, Field(min_length=1)] | None = None
    """A run folder or a policy file, [to start from its weights](usage.md#warm-start)."""
    demonstrations: Demonstrations | None = None
    """[Episodes to learn from](usage.md#demonstrations): `my_module:teacher`, a function from an
    observation to an action, or the id or the folder of a Minari dataset."""
    episodes: Annotated[Positive, Field(le=1_000_000)] | None = None
    """The number of demonstrated episodes. `null` is 20 of a function, and all of a dataset."""
    share: Annotated[Number, Field(gt=0, lt=1)] = 0.25
    """The share of each batch that is drawn from the demonstrations."""
    imitation: Annotated[Number, Field(ge=0)] = 1.0
    """The first weight of a loss that makes the policy prefer the demonstrated actions. With 0, it
    learns from their rewards alone."""
    imitation_updates: Positive = 2000
    """Updates over which `imitation` falls to 0, so that the agent can outgrow its teacher."""


class CheckpointConfig(Section):
    every: Annotated[Number, Field(gt=0)] = 60.0
    """Seconds between checkpoints, and between replay snapshots. An orderly end writes both too."""
    keep: Annotated[Positive, Field(le=1000)] = 2
    """How many checkpoints, and how many snapshots, are kept."""
    replay: bool = True
    """Write replay snapshots. Without them, replay fills anew after a restart."""
    if_lost: Literal["refuse", "use_policy"] = "refuse"
    """If the run has had a checkpoint and none is whole: `refuse` to go on, or `use_policy`, which
    [goes on from the newest policy file](recovery.md#a-lost-checkpoint)."""
    policy_every: Positive | None = None
    """Environment steps between the policy files that are kept in `policies/`. `null` keeps only
    the best and the last."""


class StopConfig(Section):
    env_steps: Positive | None = None
    """Stop after this many environment steps, counted over all actors."""
    seconds: Annotated[Number, Field(gt=0)] | None = None
    """Stop after this long, counted from when the roles are ready."""
    eval_return: Number | None = None
    """Stop when an evaluation reaches this mean return, and fresh episodes confirm it."""
    eval_metric: Number | None = None
    """Stop when the mean of `evaluation.metric` reaches this, and fresh episodes confirm it."""


class Config(Section):
    algorithm: AlgorithmName = _built_in("apex")
    """`apex`, `r2d2` where the agent needs memory, or [`novelty`](algorithms.md#hard-exploration)
    where rewards are hard to find. For [fine continuous actions](algorithms.md#dpg), `dpg`, or
    `rdpg` with memory. [On-policy](on-policy.md): `ppo`, `recurrent_ppo` or `impala`. For
    [self-play](self-play.md), `mmd`. Or [your own class](writing-an-algorithm.md). Its options go
    in `algorithm.kwargs`."""
    seed: Annotated[Count, Field(ge=0)] = 0
    """Seeds the network, the environments, exploration and sampling."""
    env: EnvConfig
    agent: AgentConfig = AgentConfig()
    team: TeamConfig = TeamConfig()
    self_play: SelfPlayConfig = SelfPlayConfig()
    actors: ActorsConfig = ActorsConfig()
    inference: InferenceConfig = InferenceConfig()
    replay: ReplayConfig = ReplayConfig()
    learner: LearnerConfig = LearnerConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    start: StartConfig = StartConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    stop: StopConfig = StopConfig()
    cluster: ClusterConfig = ClusterConfig()

    @property
    def import_paths(self) -> list[tuple[str, ImportPath]]:
        """All that is imported by name, each with its key."""
        found = []
        for key, env in (("env", self.env), ("evaluation.env", self.evaluation_env)):
            found += [(f"{key}.wrappers", one) for one in env.wrappers]
            found += [(f"{key}.id", ImportPath(env.id))] * (":" in env.id)
        return found + self.agent_import_paths + self.opponent_paths

    @property
    def opponent_paths(self) -> list[tuple[str, ImportPath]]:
        """The user's functions that play against the agent, each with its key."""
        return [(key, path) for key, name in self.fixed_players for path in function_paths([name])]

    @property
    def fixed_players(self) -> list[tuple[str, str]]:
        """The names of all opponents, each with its key."""
        trained = [("self_play.opponents", one.player) for one in self.self_play.opponents]
        return trained + [("evaluation.opponents", name) for name in self.evaluation.opponents]

    @property
    def evaluation_env(self) -> EnvConfig:
        """The environment on which scores are made: `evaluation.env` laid over `env`."""
        return self.env.for_evaluation(self.evaluation.env) if self.evaluation.env else self.env

    @property
    def figure_names(self) -> list[str]:
        """The figures from `info` that it names."""
        named = [self.evaluation.metric, *self.env.metrics, *self.evaluation_env.metrics]
        return list(dict.fromkeys(filter(None, named)))[:MAX_NAMES]

    @property
    def demonstrated_items(self) -> int:
        """How many items of each learner's part of a batch are demonstrations."""
        part = self.learner.batch_size // self.learner.count
        return max(1, round(self.start.share * part)) if self.start.demonstrations else 0

    @property
    def agent_import_paths(self) -> list[tuple[str, ImportPath]]:
        """The user's classes that make up the agent, each with its key."""
        named = [(key, operator.attrgetter(key)(self)) for key in AGENT_PARTS]
        return [(key, path) for key, path in named if path and not path.built_in]

    @property
    def played_parts(self) -> list[ImportPath]:
        """The user's classes in an agent that plays."""
        return [path for key, path in self.agent_import_paths if key not in _TRAINING_PARTS]

    @property
    def processes(self) -> dict[str, int]:
        """How many each role has. Roles come after those that they need."""
        servers = self.inference.count * (self.actors.inference == "remote")
        readers = servers or self.actors.count
        needed = -(-readers // _READERS_PER_RELAY) if readers > _READERS_OF_LEARNER else 0
        return {
            "replay": self.replay.shards,
            "learner": self.learner.count,
            "relay": needed if self.learner.relays is None else self.learner.relays,
            "inference": servers,
            "actor": self.actors.count,
            "evaluator": int(self.scoring_role == "evaluator"),
        }

    @property
    def scoring_role(self) -> Literal["actor", "evaluator"]:
        """The role that plays the run's evaluations."""
        return "actor" if self.env.single_copy else "evaluator"

    @model_validator(mode="after")
    def _fit_single_copy(self) -> Self:
        if self.evaluation_env != self.env and self.env.single_copy:  # the first also checks it
            raise ValueError("evaluation.env: with env.single_copy, there is no second environment")
        if not self.env.single_copy:
            return self
        if wrong := [
            f"{key}={str(value).lower()}"
            for key, value in _SINGLE_COPY.items()
            if operator.attrgetter(key)(self) != value
        ]:
            raise ValueError(f"env.single_copy: also needs {' '.join(wrong)}")
        workers = min(1, self.actors.workers)
        return self.replacing({"actors.envs": 1, "actors.workers": workers, "evaluation.envs": 1})


def _fields_of(section: type[Section], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, field in section.model_fields.items():
        yield prefix + name, field
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from _fields_of(field.annotation, f"{prefix}{name}.")


FIELDS = dict(_fields_of(Config))  # pydantic's field for every dotted key, sections included
SECTIONS = tuple(dict.fromkeys(key.rpartition(".")[0] for key in FIELDS if "." in key))
