"""A pool's worker process."""

import contextlib
import dataclasses
import pickle
import signal
import socket
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from ...core.errors import ConfigError
from ...core.figures import Figures
from ...core.seeds import seed_global_generators
from ...core.spec import MASK, EnvSpec
from ...processes.interrupts import handling
from ...processes.own_process import own_process
from ...processes.private_files import private
from ...processes.stacks import write_stacks_to
from ...processes.user_code import OwnDirectory, build_afresh, take_arguments
from .. import trees
from ..batched import time_limit_of
from ..contract import explain_breach
from ..curriculum import progress_listeners
from ..masks import AUTO, FORMER, SURE, MaskReader, with_mask
from ..tallies import Tally
from .channel import Channel, encode
from .shared_arrays import ObservationArrays, SharedArrays, SharedLayout
from .workers import (
    CallCommand,
    EpisodesEnded,
    FiguresCommand,
    ResetCommand,
    StartCommand,
    WorkerFailure,
    WorkerReady,
)


class Worker:
    """Owns some of a pool's environments, and resets, steps or calls them on command."""

    def __init__(self, channel: Channel, memory: int) -> None:
        self._channel, self._memory = channel, memory
        self._envs: dict[int, gym.Env] = {}
        self._ended: set[int] = set()
        self._tallies: dict[int, Tally] = {}
        self._progress = 0
        self._current_env = np.full(1, -1).data  # until the shared arrays exist

    def run(self) -> None:
        """Serves until the pool hangs up or an environment raises, which it reports."""
        try:
            self._serve(self._channel.receive())
        except (Exception, SystemExit) as error:
            with contextlib.suppress(EOFError):  # the pool has closed, and that is what this is
                known = explain_breach("the environment", error) or error
                bad_config = str(known) if isinstance(known, ConfigError) else None
                self._channel.send(
                    encode(WorkerFailure(self._current_env[0], traceback.format_exc(), bad_config))
                )
        for env in self._envs.values():
            env.close()

    def _serve(self, start: StartCommand) -> None:
        """Makes the environments, maps the shared arrays, and then answers commands for ever."""
        if start.seed is not None:
            seed_global_generators(start.seed)
        makers: dict[int, Callable[[], gym.Env]] = pickle.loads(start.makers)
        OwnDirectory(__name__).__enter__()  # for good: no path of ours is used here
        for index, make in makers.items():
            self._current_env[0] = index
            self._envs[index] = build_afresh(make)
        first = next(iter(self._envs.values()))
        spaces = {i: (env.observation_space, env.action_space) for i, env in self._envs.items()}
        limit = time_limit_of(self._envs.values())
        self._channel.send(
            encode(WorkerReady(spaces, dict(first.metadata), limit, first.render_mode))
        )

        layout = self._channel.receive()
        self._shared = shared = SharedArrays(layout, self._memory, allocate=False)
        self._current_env = shared.current_env[start.number :].data
        masks = _mask_readers(layout, self._envs)
        self._write = _writer(shared.latest, masks, shared.unread_masks)
        self._write_final = shared.final and _writer(shared.final, masks, shared.unread_masks)
        self._actions = {leaf.path: array for leaf, array in shared.actions}
        self._action_space = layout.action_space
        self._listeners = {i: progress_listeners([env]) for i, env in self._envs.items()}
        progress = shared.progress.data
        while True:
            self._channel.wait(None)
            command = self._channel.receive()
            if progress[0] != self._progress:
                self._set_progress(progress[0])
            if isinstance(command, ResetCommand):
                self._reset(command)
                self._channel.send(bytes([command.buffer]))
            elif isinstance(command, CallCommand):
                self._channel.send(encode(dict(self._call(command))))
            elif isinstance(command, FiguresCommand):
                if command.rules is not None:
                    self._tallies = {index: Tally(command.rules) for index in self._envs}
                self._channel.send(encode({i: one.figures() for i, one in self._tallies.items()}))
            elif figures := self._step(start.buffers[command]):
                self._channel.send(encode(EpisodesEnded(command, figures)))
            else:
                self._channel.send(bytes([command]))
            shared.cpu_seconds[start.number] = time.process_time()

    def _set_progress(self, progress: int) -> None:
        self._progress = progress
        for index, listeners in self._listeners.items():
            self._current_env[0] = index
            for listener in listeners:
                listener(progress - 1)

    def _call(self, call: CallCommand) -> Iterator[tuple[int, Any]]:
        for index, env in self._envs.items():
            self._current_env[0] = index
            found = env.get_wrapper_attr(call.name)
            yield index, found(*call.args, **call.kwargs) if callable(found) else found

    def _reset(self, command: ResetCommand) -> None:
        for index, (seed, options) in command.envs.items():
            self._current_env[0] = index
            self._restart(index, seed=seed, options=options)

    def _restart(self, index: int, **arguments: Any) -> None:
        shared = self._shared
        observation, info = self._envs[index].reset(**arguments)
        self._write(index, observation, info, False)
        shared.rewards[index] = shared.terminated[index] = shared.truncated[index] = 0
        self._ended.discard(index)
        if self._tallies:
            self._tallies[index].restart()

    def _copy_actions(self, part: range) -> Iterable[Any]:
        """Each environment's own copy, since it may keep its action."""
        space = self._action_space
        if isinstance(space, gym.spaces.Discrete) or space.shape:  # its rows have the right types
            return self._actions[()][part.start : part.stop].copy()
        return [trees.sample_at(space, self._actions, index) for index in part]

    def _step(self, part: range) -> dict[int, Figures]:
        """Steps this worker's part of a buffer, and resets environments whose episodes ended.

        Returns the figures of the episodes that end now, if it keeps any.
        """
        shared, envs, ended, write, current_env = (
            self._shared,
            self._envs,
            self._ended,
            self._write,
            self._current_env,
        )
        own = slice(part.start, part.stop)
        actions = self._copy_actions(part)
        shared.terminated[own] = shared.truncated[own] = False
        rewards, tallies, figures = shared.rewards, self._tallies, {}
        for index, skip, action in zip(part, shared.skipped[own].tolist(), actions, strict=True):
            if skip:
                continue
            current_env[0] = index
            if index in ended:
                self._restart(index)
                continue
            observation, reward, terminated, truncated, info = envs[index].step(action)
            try:
                rewards[index] = reward
            except ValueError:  # an array of one
                rewards[index : index + 1] = reward
            if tallies:
                tally = tallies[index]
                tally.info = info
                if tally.adds_up:
                    tally.add()
                if (terminated or truncated) and (own_figures := tally.end()):
                    figures[index] = own_figures
            if last := terminated or truncated:
                shared.terminated[index], shared.truncated[index] = terminated, truncated
                if self._write_final:
                    self._write_final(index, observation, info, last)
                    observation, info = envs[index].reset()
                    last = False
                else:
                    ended.add(index)
            write(index, observation, info, last)
        return figures


def _mask_readers(layout: SharedLayout, envs: dict[int, gym.Env]) -> dict[int, MaskReader]:
    """For each environment, what reads the mask that the pool keeps in `info`, if it keeps one."""
    if not (space := layout.masked_actions):
        return {}
    actions = EnvSpec.of((), space)
    spec = with_mask(
        actions, layout.observation_space, AUTO if layout.mask == SURE else layout.mask
    )
    if spec.mask_source == "observation" or layout.mask == FORMER:
        spec = dataclasses.replace(actions, mask_source="info")
    reader = _ForgivingReader if layout.mask == AUTO and not space.is_discrete else MaskReader
    return {index: reader(env, spec, choice=layout.mask) for index, env in envs.items()}


class _ForgivingReader(MaskReader):
    """For a pool whose user named no mask, and may keep one for several dimensions in any form."""

    failed = False

    def read(self, observation: Any, info: Mapping[str, Any], last: bool) -> np.ndarray | None:
        try:
            return None if self.failed else super().read(observation, info, last)
        except Exception as error:  # of the reading, or of the user's method
            self.failed = True
            warnings.warn(f"the pool leaves a mask out: {error!r}", stacklevel=1)
            return None


def _writer(
    observed: ObservationArrays, masks: dict[int, MaskReader], unread: np.ndarray
) -> Callable[[int, Any, dict[str, Any], Any], None]:
    """Returns a function that copies one environment's observation and `info` into the arrays."""
    arrays = [(leaf.read, array) for leaf, array in observed.observation]
    informed: set[int] = set()  # those whose last `info` was not empty

    def write(index: int, observation: Any, info: dict[str, Any], last: Any) -> None:
        for read, array in arrays:
            array[index] = read(observation)
        if masks and (info or not masks[index].idle):
            mask = masks[index].read(observation, info, last)
            if mask is None and getattr(masks[index], "failed", False):
                unread[index] = True
            if mask is not None or MASK in info:
                info = {**info, MASK: mask}
        if info or index in informed:
            (informed.add if info else informed.discard)(index)
            for leaf, array, given in observed.info:
                given[index] = present = info.get(leaf.path[0]) is not None  # pyright: ignore
                if present:
                    array[index] = leaf.read(info)

    return write


def main() -> None:
    """Runs a worker on the file descriptors that its pool has sent."""
    connection, memory, _lifeline, stacks = map(int, take_arguments()[1:])
    write_stacks_to(stacks)
    own_process()
    # These come to a whole group. The pool's owner decides.
    with handling((signal.SIGINT, signal.SIGTERM, signal.SIGHUP), lambda *_: None):
        Worker(Channel(private(socket.socket(fileno=connection))), memory).run()
