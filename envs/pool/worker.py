"""A pool's worker process."""

import contextlib
import functools
import pickle
import signal
import socket
import time
import traceback

import gymnasium as gym
import numpy as np

from ...core.errors import ConfigError
from ...core.seeds import seed_global_generators
from ...processes.interrupts import handling
from ...processes.private_files import private
from ...processes.user_code import OwnDirectory, build_afresh
from ..contract import explain_breach
from ..copies import Copies
from ..serial import Stepper, time_limit_of
from .channel import Channel, encode
from .shared_arrays import SharedArrays, copy_rows
from .workers import EpisodesEnded, StartCommand, WorkerFailure, WorkerReady


class Worker:
    """Owns some of a pool's environments, and steps them on command.

    A command is the number of a buffer to step, or else a function to call with the `Stepper`.
    """

    def __init__(self, channel: Channel, memory: int) -> None:
        self._channel, self._memory = channel, memory
        self._envs: list[gym.Env] = []
        self._current_env = np.full(1, -1).data  # until the shared arrays exist

    def run(self) -> None:
        """Serves until the pool hangs up or an environment raises, which it reports."""
        try:
            start = self._channel.receive()
            self._serve(start, self._make_envs(start))
        except (Exception, SystemExit) as error:
            with contextlib.suppress(EOFError):  # the pool has closed, and that is what this is
                known = explain_breach("the environment", error) or error
                bad_config = str(known) if isinstance(known, ConfigError) else None
                failure = WorkerFailure(self._current_env[0], traceback.format_exc(), bad_config)
                self._channel.send(encode(failure))
        for env in self._envs:
            env.close()

    def _make_envs(self, start: StartCommand) -> dict[int, gym.Env]:
        """Makes the environments, and tells the pool what they are like."""
        if start.seed is not None:
            seed_global_generators(start.seed)
        makers = pickle.loads(start.makers)
        OwnDirectory(__name__).__enter__()  # for good: no path of ours is used here

        def make(index: int) -> gym.Env:
            self._current_env[0] = index
            return build_afresh(makers[index])

        self._envs = Copies("the pool", [functools.partial(make, index) for index in makers])
        envs, first = dict(zip(makers, self._envs, strict=True)), self._envs[0]
        spaces = {index: (env.observation_space, env.action_space) for index, env in envs.items()}
        ready = WorkerReady(
            spaces, dict(first.metadata), time_limit_of(self._envs), first.render_mode
        )
        self._channel.send(encode(ready))
        return envs

    def _serve(self, start: StartCommand, envs: dict[int, gym.Env]) -> None:
        """Maps the shared arrays, and then answers commands for ever."""
        channel, layout = self._channel, self._channel.receive()
        shared, space = SharedArrays(layout, self._memory, allocate=False), layout.action_space
        self._current_env = shared.current_env[start.number :].data
        stepper = Stepper(envs, shared.latest, shared.final, self._current_env)
        progress, told, moving = shared.progress.data, 0, shared.moving.data
        # The rows of such an array have the types of the space's samples.
        rows = shared.actions[()] if isinstance(space, gym.spaces.Discrete) or space.shape else None
        while True:
            channel.wait(None)
            command = channel.receive()
            if progress[0] != told:
                stepper.set_progress((told := progress[0]) - 1)
            if callable(command):
                channel.send(encode(command(stepper)))
            else:
                indices = [index for index in start.buffers[command] if moving[index]]
                # Each environment gets its own copy, since it may keep its action.
                if rows is None:
                    actions = [copy_rows(space, shared.actions, index) for index in indices]
                else:
                    actions = rows.take(indices, 0)
                figures = stepper.step(indices, actions)
                channel.send(
                    encode(EpisodesEnded(command, figures)) if figures else bytes([command])
                )
            shared.cpu_seconds[start.number] = time.process_time()


def main(connection: int, memory: int) -> None:
    """Runs a worker on the file descriptors that its pool has sent."""
    # These come to a whole group. The pool's owner decides.
    with handling((signal.SIGINT, signal.SIGTERM, signal.SIGHUP), lambda *_: None):
        Worker(Channel(private(socket.socket(fileno=connection))), memory).run()
