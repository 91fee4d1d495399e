"""The keys of a run's course: `start`, `evaluation`, `checkpoint` and `stop`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from .fields import Demonstrations, FigureName, Fraction, Number, Positive, Section
from .self_play import Contestant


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
