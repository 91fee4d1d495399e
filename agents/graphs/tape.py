"""A CPU's counterpart of a CUDA graph: a function's kernels, recorded once and then replayed.

A replay runs none of the function's Python and no autograd. Each kernel writes where it wrote
before, so views cost nothing and little is allocated. Small networks spend much of their time on
those things.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..tensors import Tensors, agree, moved, span
from .obstacles import State, broken_by, log_obstacle, replacement

Output = TypeVar("Output")
_MOST_BYTES = 2**26  # of all results together. Beyond that, the kernels take all the time anyway.
_MOST_FORMS = 256


class Tapes(Generic[Output]):
    """Calls `function`, or replays its tape for inputs whose form has had its `sightings`.

    The function must do the same for all inputs of one form. It may change the tensors that `state`
    lists, in place. A replay's output is overwritten by the next.

    Recording rests on private parts of torch. So each tape's first replay is compared with the
    function itself. After a difference or an error, only the function runs.
    """

    def __init__(
        self, function: Callable[[Tensors], Output], sightings: int = 3, state: State = list
    ) -> None:
        self.replays = 0
        self._function, self._worthwhile, self._state = function, sightings, state
        self._room = _MOST_BYTES  # 0 once nothing more is recorded
        self._sightings: Counter[Hashable] = Counter()
        self._unchecked: dict[Hashable, _Tape[Output]] = {}
        self._tapes: dict[Hashable, _Tape[Output]] = {}

    def __call__(self, tensors: Tensors) -> Output:
        form = tuple((name, one.shape, one.stride(), one.dtype) for name, one in tensors.items())
        if tape := self._tapes.get(form):
            self.replays += 1
            return tape.replay(tensors)
        if form in self._unchecked:
            return self._check(form, tensors)
        if self._room and (form in self._sightings or len(self._sightings) < _MOST_FORMS):
            self._sightings[form] += 1
            if self._sightings[form] == self._worthwhile:
                return self._record(form, tensors)
        return self._function(tensors)

    def _record(self, form: Hashable, tensors: Tensors) -> Output:
        # Inference mode would show composite operators whole, and hide what they read.
        grad_mode, saved = torch.is_grad_enabled(), _Saved(self._state())
        try:
            from .dispatch import Recorder

            with torch.inference_mode(False), torch.set_grad_enabled(grad_mode):
                inputs = {name: moved(one, torch.clone) for name, one in tensors.items()}
                with Recorder(self._room) as recorder:
                    output = self._function(inputs)
        except Exception as error:  # if it is the function's own, it comes again below
            self._give_up(broken_by("recording", error))
            saved.restore()
            return self._function(tensors)
        if obstacle := recorder.obstacle or replacement(saved.tensors, self._state()):
            self._room = 0
            log_obstacle(f"for further shapes, {obstacle}" if self._tapes else obstacle)
        else:
            places = [one if one.is_contiguous() else span(one) for one in inputs.values()]
            self._room, self._unchecked[form] = recorder.room, _Tape(places, recorder.calls, output)
        return output

    def _check(self, form: Hashable, tensors: Tensors) -> Output:
        """Runs a tape and then the function, from the same state. The function's results stand."""
        tape, saved = self._unchecked.pop(form), _Saved(self._state())
        replayed, obstacle = None, "a replay gave other values than the code itself"
        try:
            replayed = [*_leaves(tape.replay(tensors)), *_Saved(saved.tensors).values]
        except Exception as error:
            obstacle = broken_by("a replay", error)
        saved.restore()
        output = self._function(tensors)
        if replayed is not None and all(map(agree, replayed, [*_leaves(output), *self._state()])):
            self._tapes[form] = tape
            self.replays += 1
        else:
            self._give_up(obstacle)
        return output

    def _give_up(self, obstacle: str) -> None:
        self._tapes, self._unchecked, self._room = {}, {}, 0
        log_obstacle(obstacle)


class _Tape(NamedTuple, Generic[Output]):
    places: list[Tensor]  # where its calls read the inputs
    calls: list[Callable[[], object]]
    output: Output

    def replay(self, tensors: Tensors) -> Output:
        with torch.inference_mode():
            for place, tensor in zip(self.places, tensors.values(), strict=True):
                place.copy_(tensor if place.shape == tensor.shape else span(tensor))
            for call in self.calls:
                call()
        return self.output


class _Saved:
    """The present values of some tensors, and the state of torch's generator."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors, self.values = tensors, [one.detach().clone() for one in tensors]
        self._random = torch.get_rng_state()

    def restore(self) -> None:
        torch.set_rng_state(self._random)
        for tensor, values in zip(self.tensors, self.values, strict=True):
            if not torch.equal(tensor, values):
                tensor.detach().copy_(values)


def _leaves(output: object) -> list[Tensor]:
    if isinstance(output, dict | tuple | list):
        parts = output.values() if isinstance(output, dict) else output
        return [leaf for part in parts for leaf in _leaves(part)]
    return [output] if isinstance(output, Tensor) else []
