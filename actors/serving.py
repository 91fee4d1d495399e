"""Batched inference for a trained policy, apart from any run."""

import contextlib
import os
import re
import threading
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from ..agents.policy.acting import InputReader, missing
from ..agents.policy.sizes import state_with_room
from ..configs.cluster import is_loopback
from ..configs.loading import load_config
from ..core.errors import BadValueError, ConfigError, RunError
from ..core.experience import ACTION, PREVIOUS_ACTION, Q_VALUES, STATE, Version, Weights
from ..core.leaves import MASK
from ..core.spec import OMITTED
from ..core.trees import Tree, map_tree, unflatten
from ..protocol.keys import own_keys_for, read_keys
from ..protocol.messages import Described, GetDescription, Infer, Inferred, Message
from ..protocol.sockets import Client, Server, Transport
from ..storage.files import user_path
from .inference import Batcher

if TYPE_CHECKING:
    from ..agents.policy.policy import Policy

File = str | os.PathLike[str]
Reply = TypeVar("Reply", bound=Message)
_WAIT_SECONDS = 0.05


def _transport(address: str, key_file: File | None) -> Transport:
    match = re.fullmatch(r"ipc://.+|tcp://([\w.-]+):(\d+|\*)", address)
    if not match:
        raise ConfigError(
            f"address: {address!r} should look like tcp://127.0.0.1:7800 or ipc://PATH"
        )
    if match[1] and not is_loopback(match[1]) and not key_file:
        raise ConfigError("address: beyond 127.0.0.1, give a key_file from `qtroupe keygen`")
    return Transport(read_keys(user_path(key_file)) if key_file else own_keys_for(address))


class InferenceServer(contextlib.ExitStack):
    """Answers `InferenceClient`s in batches, from a thread, until it is closed.

    policy: what `load_policy` returned.
    address: where it listens. The attribute of this name then has the port that `*` stood for.
    batch_size, max_wait, device: as the `inference` keys of a config.
    key_file: admits its holders. Without one, it admits only this user.
    """

    def __init__(
        self,
        policy: "Policy",
        address: str = "tcp://127.0.0.1:*",
        *,
        batch_size: int | None = None,
        max_wait: float | None = None,
        device: str | None = None,
        key_file: File | None = None,
    ) -> None:
        from ..agents.devices import choose_device
        from ..agents.policy.runner import PolicyRunner

        super().__init__()
        given = {"batch_size": batch_size, "max_wait": max_wait, "device": device}
        options = load_config({"env.id": "any", "inference": given}).inference
        self._agent, self._loaded = policy.runner.agent, 0
        self._agent.env.require_one_player("InferenceServer")
        runner = PolicyRunner(self._agent, device=choose_device("device", options.device))
        with contextlib.ExitStack() as cleanup:
            server = Server(cleanup.enter_context(_transport(address, key_file)), address)
            self.address = server.address
            self._batcher = Batcher(runner, server, options)
            self.load(policy)
            self._closing = threading.Event()
            (thread := threading.Thread(target=self._serve, name="inference", daemon=True)).start()
            cleanup.callback(thread.join)
            cleanup.callback(self._closing.set)
            self.push(cleanup.pop_all())

    def load(self, policy: "Policy") -> int:
        """Swaps the weights between two batches. Returns the version that answers will carry."""
        if not policy.runner.agent.has_network_of(self._agent):
            raise ConfigError("policy: its network differs from the one that is served")
        version, self._loaded = self._loaded, self._loaded + 1
        self._batcher.load(Weights(Version("", version), 0, policy.runner.export()))
        return version

    def _serve(self) -> None:
        while not self._closing.is_set():
            try:
                self._batcher.step(_WAIT_SECONDS)
            except Exception as error:  # such as a GPU's lack of memory, which may pass
                self._batcher.refuse_waiting(f"the forward pass failed: {error!r}")


class Answer(NamedTuple):
    """What an inference server chose for a batch of observations."""

    action: Tree
    """`[batch, ...]` best legal actions, ready for `env.step`."""
    q_values: np.ndarray | None
    """`[batch, action]`, in units of return, or None if the algorithm has no Q-values."""
    state: np.ndarray
    """To give with these episodes' next observations. Set a row to 0 where an episode starts."""
    version: int
    """Of the weights."""


class InferenceClient(contextlib.ExitStack):
    """Asks an `InferenceServer` for actions, and needs no torch.

    Use one in each thread. It waits up to `timeout` for each answer. `actions` is as in
    `load_policy`.
    """

    def __init__(
        self,
        address: str,
        *,
        key_file: File | None = None,
        timeout: float = 60.0,
        actions: int | None = None,
    ) -> None:
        super().__init__()
        self._address, self._timeout = address, timeout
        with contextlib.ExitStack() as cleanup:
            transport = cleanup.enter_context(_transport(address, key_file))
            self._client = Client(transport, address, "the inference server")
            agent = self._call(GetDescription(), Described)
            agent.spec.require_one_player("InferenceClient")
            self._spec, self._remembers = agent.spec, bool(agent.state_shape)
            self._reader = InputReader(
                agent.spec, agent.state_shape, agent.reward_clip, actions=actions
            )
            self.push(cleanup.pop_all())

    def step(
        self,
        observation: Any,
        state: np.ndarray | None = None,
        previous_action: Any = None,
        reward: Any = None,
        action_mask: Any = OMITTED,
    ) -> Answer:
        """Chooses an action for each row. All arguments are `[batch, ...]`.

        Only an agent with memory reads the state, action and reward. At an episode's start, the
        previous action is one less than the first category, or the middle of a range. Where the
        agent stacks frames, give whole stacks.
        """
        spec, space, reader = self._spec, self._spec.action_space, self._reader
        count, state = reader.batch_size(observation), state if self._remembers else None
        if state is not None and np.any(state):  # some episode is under way
            if previous_action is None:
                raise missing(PREVIOUS_ACTION)
        elif reward is None:
            reward = 0.0
        elif self._remembers and state is None and np.any(reward):
            raise missing(STATE)
        previous = space.none((count,)) if previous_action is None else previous_action
        if space.is_discrete:
            previous = np.broadcast_to(previous, count).astype(np.int64)
        players = reader.restore(reader.columns_of(previous, state, count), count)
        own = reader.sized_for(observation, action_mask, (count,)).own
        mask = own.mask_for(observation, action_mask, (count,))
        inputs = reader.pack(players, np.zeros(count, bool), observation, mask, reward)
        for leaf in spec.leaves:
            if leaf.stack > 1 and leaf.read_stack(observation, (count,)) is None:
                raise BadValueError(f"{leaf.name} should have stacks of {leaf.stack} frames")
        reply = self._call(Infer(rows=inputs.rows, state=inputs.state), Inferred)
        shown = inputs.outputs_for_env(spec, reply.decision, own.actions)
        given = inputs.for_env(unflatten(ACTION, reply.action)), shown.get(Q_VALUES), reply.state
        action, values, after = map_tree(lambda column: column[:, 0].copy(), given)
        if after is None:
            after = np.zeros((count, 2, 0), np.float32)
        elif spec.picked:
            further = spec.further_actions
            after = state_with_room(after, inputs.rows[MASK][:, 0, further], own.actions - further)
        return Answer(space.to_env(action), values, after, reply.version.updates)

    def _call(self, request: Message, expected: type[Reply]) -> Reply:
        reply = self._client.call(request, expected, self._timeout)
        if reply is None:
            raise RunError(
                f"no answer from an inference server at {self._address} for {self._timeout:g} s. "
                "One that has a key_file, or is another user's, answers only with that file."
            )
        return reply
