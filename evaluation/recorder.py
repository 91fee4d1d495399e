"""Gathers the steps of episodes, as they come, into padded arrays."""

from collections import defaultdict
from typing import Any

import numpy as np

from ..core.spec import MASK, EnvSpec
from ..core.trees import map_tree, nest
from ..envs.batched import Step
from .episodes import Choice, Episodes, Scores, Turn


class Recorder:
    """Takes the steps and choices of one round, and gives them as `Episodes`."""

    def __init__(self, spec: EnvSpec) -> None:
        self._spec = spec
        # By name: the times, the episodes and the values of each call.
        self._pieces: dict[str, list[tuple[np.ndarray, np.ndarray, Any]]] = defaultdict(list)
        self._outputs: list[str] | None = None

    def add_step(self, step: Step, times: np.ndarray) -> None:
        """`times` are those of the step's observations."""
        row = {name: column[:, 0] for name, column in step.observation.items()}
        row.setdefault(MASK, np.ones((len(times), self._spec.actions), bool))
        row |= {"reward": step.reward[:, 0], "terminated": step.terminated, "last": step.last}
        # Copies, since the policy gets the same arrays, and may change them.
        self._pieces["rows"].append((times, step.envs, map_tree(np.copy, row)))

    def add_choice(self, turn: Turn, choice: Choice) -> None:
        self._outputs = list(choice.outputs) if self._outputs is None else self._outputs
        if set(choice.outputs) != set(self._outputs):
            raise ValueError(
                f"the policy's outputs were {self._outputs}, and now are {[*choice.outputs]}"
            )
        # Copies, since a policy may reuse its arrays.
        values = {
            "action": choice.action,
            "outputs": dict(choice.outputs),
            "next_state": choice.state,
        }
        for name, tree in values.items():
            if tree is not None:
                copied = map_tree(lambda array: np.asarray(array).copy(), tree)
                self._pieces[name].append((turn.time, turn.episodes, copied))

    def finish(self, scores: Scores, initial_state: Any) -> Episodes:
        lengths = scores.lengths
        mask = np.arange(lengths.max())[:, None] < lengths

        def padded(array: np.ndarray) -> np.ndarray:
            array = array.copy()
            array[~mask] = 0
            return array

        def before(state: np.ndarray, initial: np.ndarray) -> np.ndarray:
            return padded(np.concatenate([np.broadcast_to(initial, state[:1].shape), state[:-1]]))

        rows = self._spread("rows", (len(mask) + 1, len(lengths)))
        now = {name: padded(column[:-1]) for name, column in rows.items()}
        then = {name: column[1:] for name, column in rows.items()}
        truncated = then["last"] & ~then["terminated"]
        truncated[lengths[scores.cut] - 1, scores.cut] = True
        after = self._spread("next_state", mask.shape)
        return Episodes(
            **vars(scores),
            mask=mask,
            observation=nest({leaf.path: now[leaf.name] for leaf in self._spec.leaves}),
            next_observation=nest({leaf.path: then[leaf.name] for leaf in self._spec.leaves}),
            action_mask=now[MASK],
            next_action_mask=then[MASK],
            action=self._spread("action", mask.shape),
            reward=then["reward"],
            terminated=then["terminated"],
            truncated=truncated,
            outputs=self._spread("outputs", mask.shape),
            state=None if after is None else map_tree(before, after, initial_state),
            next_state=after,
        )

    def _spread(self, name: str, shape: tuple[int, ...]) -> Any:
        if name not in self._pieces:
            return None
        times, episodes, values = zip(*self._pieces.pop(name), strict=True)

        def scatter(*parts: np.ndarray) -> np.ndarray:
            dtype = np.result_type(*{part.dtype for part in parts})
            array = np.zeros((*shape, *parts[0].shape[1:]), dtype)
            for time, episode, part in zip(times, episodes, parts, strict=True):
                if len(part) != len(time):
                    raise ValueError(
                        f"the policy gave {len(part)} rows of {name} for {len(time)} episodes"
                    )
                array[time, episode] = part
            return array

        return map_tree(scatter, *values)
