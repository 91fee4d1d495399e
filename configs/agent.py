"""The keys of what learns: `agent`, its `network`, and `team`."""

from typing import Annotated, Literal

from pydantic import Field

from .fields import (
    CoreName,
    Count,
    Fraction,
    ImportPathField,
    Number,
    Positive,
    Section,
    built_in,
    or_words,
)

_Convolutions = tuple[tuple[Positive, Positive, Positive], ...]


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
    core: CoreName | None = built_in("lstm")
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
