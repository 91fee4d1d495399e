"""Demonstrated episodes as they are stored and sent: one table of rows, episode after episode.

As in a run, row t holds observation t with the action and the reward that led to it. Sets, and
the actions that pick from them, are in the agent's form.
"""

import numpy as np

from .errors import BadValueError
from .experience import PREVIOUS_ACTION, REWARD, TERMINATED, Arrays
from .leaves import MASK, check_finite
from .sets import gather_items, legal_picks
from .spec import EnvSpec
from .trees import Tree, flatten

LAST = "last"  # True in an episode's final row
INPUT_REWARD = "input_reward"  # that an agent with memory reads, where that is not `REWARD`
SCORE = "score"  # the reward in the task's own units, where that is not `REWARD`
MAX_BYTES = 2**29  # which one message can carry


def episode_rows(
    spec: EnvSpec, observation: Arrays, action: Tree, reward: np.ndarray, terminated: bool
) -> Arrays:
    """Checked `[row, player, ...]` columns, from L + 1 observations and L actions and rewards."""
    for leaf in spec.leaves:
        leaf.check(observation[leaf.name])
    check_finite(REWARD, reward)
    if spec.picked:
        observation = observation | {MASK: legal_picks(spec, observation)}
    masks = observation[MASK][:-1] if spec.has_masks else None
    if not (legal := spec.action_space.allows(action, masks)).all():
        raise BadValueError(f"the action of step {legal.argmin()} is not legal")
    observation, picks = gather_items(spec, observation)
    if picks is not None:
        action = ((picks[:-1] == action[:, None]) & observation[MASK][:-1]).argmax(-1)
    steps = flatten(PREVIOUS_ACTION, action) | {REWARD: reward.astype(np.float64)}
    rows = observation | {name: np.insert(one, 0, 0, 0) for name, one in steps.items()}
    last = np.arange(len(reward) + 1) == len(reward)
    columns = {name: column[:, None] for name, column in rows.items()}
    return columns | {LAST: last, TERMINATED: last & terminated}


def describe_demonstrations(rows: Arrays) -> dict[str, float]:
    episodes = int(rows[LAST].sum())
    return {
        "episodes": episodes,
        "steps": len(rows[LAST]) - episodes,
        "mean_return": float(rows.get(SCORE, rows[REWARD]).sum() / episodes),
    }
