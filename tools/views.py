"""How an agent sees its environment, in words, for `qtroupe check`."""

import logging
import math
from collections.abc import Iterator

import numpy as np

from ..agents.algorithms.choices import BranchingChoices, JointChoices
from ..agents.networks.plan import EncoderPlan, image_shape
from ..agents.spec import AgentSpec
from ..core.spec import IMAGE_MIN_SIDE, Leaf
from ..envs.atari import plays_atari


class Notices(logging.Handler):
    """What the environment's probe says that it leaves out. One with a `fix` is a warning."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._fixes: dict[str, str | None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self._fixes[record.getMessage()] = getattr(record, "fix", None)

    @property
    def notes(self) -> list[str]:
        return [text for text, fix in self._fixes.items() if not fix]

    @property
    def warnings(self) -> list[str]:
        return [f"{text}. {fix}" for text, fix in self._fixes.items() if fix]


def describe_space(leaf: Leaf) -> str:
    """A leaf as its space: categories as Gymnasium writes them, and any other as an array."""
    if not leaf.sizes:
        return f"{leaf.dtype}{list(leaf.shape)}"
    sizes, starts = (np.reshape(one, leaf.shape).tolist() for one in (leaf.sizes, leaf.starts))
    start = f", start={starts}" * any(leaf.starts)
    return f"{'Multi' * bool(leaf.shape)}Discrete({sizes}{start})"


def describe_input(agent: AgentSpec, leaf: Leaf, plan: EncoderPlan) -> str:
    """What the built-in encoder makes of a leaf."""
    stack = [f"with the {leaf.stack - 1} frames before"] * (leaf.stack > 1)
    if encoder := agent.network.custom_encoder:
        return ", ".join([*stack, f"as it is, to {encoder.id}"])
    if plan.kind in ("one_hot", "embedding", "beliefs"):
        forms = {"one_hot": "one-hot", "embedding": "embedded"}
        return ", ".join([*stack, forms.get(plan.kind, "with card beliefs")])
    if plan.kind == "flat":
        count = math.prod(leaf.seen_shape)
        form = f"flattened to {count:,} numbers" if len(leaf.seen_shape) > 1 else "as numbers"
    else:
        form = "as an image of height {}, width {} and channels {}".format(
            *image_shape(leaf, plan.height_axis)
        )
    side = 2 * plan.focus_radius + 1
    changes = {
        f"with a window of {side} by {side} around channel {plan.focus_channel}": plan.kind
        == "focus",
        "less its background": plan.subtract_background,
        "standardised": plan.normalize,
        "divided by 255": plan.scale != 1,
        "rounded to float32": leaf.dtype == "float64" and not plan.normalize,
    }
    return ", ".join([*stack, form, *(text for text, applies in changes.items() if applies)])


def describe_choices(algorithm: object) -> str | None:
    """How Q-learning takes an action space of several dimensions, and what that rules out."""
    choices = getattr(algorithm, "choices", None)
    if not isinstance(choices, JointChoices | BranchingChoices):
        return None
    bins = f" Each continuous dimension has {choices.bins} values (agent.bins)."
    bins *= any(leaf.low for leaf in choices.space.leaves)
    if isinstance(choices, JointChoices):
        return f"exact: a Q-value for each of the {choices.count:,} joint actions.{bins}"
    return (
        f"branching: {len(choices.sizes):,} dimensions have their own Q-values, {choices.count:,} "
        f"in all.{bins} An action's value is their mean, so it cannot learn that the best choice "
        "in one dimension depends on the choice in another at the same step. If it does, raise "
        "agent.joint_limit to the number of joint actions, or use algorithm=dpg for a Box."
    )


def describe_mask(agent: AgentSpec) -> str | None:
    if agent.config.env.library == "openspiel":
        return "the game's rules"
    return agent.env.mask_name if agent.env.mask_source else None


def other_changes(agent: AgentSpec) -> Iterator[str]:
    """What else differs between the environment's own output and what the agent gets."""
    spec, config = agent.env, agent.config
    if plays_atari(config.env):
        yield "the frames are preprocessed"
    if spec.frames_per_step > 1:
        yield f"each action is repeated for {spec.frames_per_step} frames"
    if config.env.life_loss == "terminal":
        yield "in training, a lost life ends the episode"
    if spec.team and spec.team.seat_widths:
        yield "the players' vectors are padded with zeros to the longest"
    if limit := config.agent.reward_clip:
        yield f"rewards are clipped to between {-limit:g} and {limit:g}"


def flattened_images(agent: AgentSpec) -> Iterator[str]:
    """A warning for each leaf that has the form of an image, and is not taken for one."""
    network = agent.network
    for leaf in [] if network.custom_encoder else agent.env.game_leaves:
        grid = len(leaf.shape) == 2 and min(leaf.shape) >= IMAGE_MIN_SIDE
        if grid and leaf.height_axis is None and not leaf.sizes:
            yield (
                f"{leaf.name} is flattened, so no convolution sees it. If it is an image, make it "
                f"uint8, or give it a channel axis, {[*leaf.shape, 1]}, as the wrapper "
                "gymnasium.wrappers:ReshapeObservation does."
            )
