"""Finds the config keys that are set to no effect, by watching which ones an algorithm reads."""

from collections.abc import Iterator
from typing import Any, Self, cast

from ..configs.fields import Section
from ..configs.loading import config_from_tree, dotted_values, with_defaults
from ..configs.schema import Config
from ..core.algorithm_facts import AlgorithmDefaults
from .algorithm import Algorithm
from .networks.network import Network

_LOSS_KEYS = (
    "agent.value_rescaling",
    "agent.loss",
    "agent.munchausen",
    "agent.action_gap",
    "agent.trace",
    "team.method",
    "team.auxiliary_weight",
)
# Keys that mean something only if the algorithm, or a part that it uses, reads them.
_ALGORITHM_KEYS = (
    *_LOSS_KEYS,
    "agent.bins",
    "agent.joint_limit",
    "agent.network.",
    "team.card_beliefs",
    "actors.exploration",
    "actors.epsilon",
    "actors.hold",
    "actors.redraw_epsilon",
    "learner.optimizer",
    "learner.lr",
    "learner.adam_eps",
    "learner.target_every",
    "learner.soft_target",
)
_SEQUENCE_KEYS = (
    "agent.trace",
    "agent.sequence_length",
    "agent.burn_in",
    "agent.stride",
    "agent.priority_eta",
)
# Keys that reach a `Network` through its spec.
_ENCODER_KEYS = (
    "conv",
    "normalize_inputs",
    "egocentric",
    "focus_channel",
    "focus_radius",
    "subtract_background",
)
_CORE_KEYS = ("agent.network.core", "agent.network.lstm", "agent.network.lstm_layers")


class _Watched:
    """Stands in for a section of a config, and notes each key that is read."""

    def __init__(self, section: Section, prefix: str, read: set[str]) -> None:
        self._section, self._prefix, self._read = section, prefix, read

    def __getattr__(self, name: str) -> Any:
        value, key = getattr(self._section, name), self._prefix + name
        if isinstance(value, Section):
            return _Watched(value, f"{key}.", self._read)
        self._read.add(key)
        return value

    def __deepcopy__(self, memo: Any) -> Self:
        return self


class KeyReads:
    """Gives an algorithm `config`, and afterwards says what it has ignored."""

    def __init__(self, config: Config) -> None:
        self._real, self._read = config, set[str]()
        self.config = cast("Config", _Watched(config, "", self._read))

    def start_learning(self) -> None:
        """Call it before the learner is built. A key of the loss counts only if that reads it."""
        self._read -= {key for key in self._read if key.startswith(_LOSS_KEYS)}

    def warnings(self, algorithm: Algorithm, defaults: AlgorithmDefaults) -> Iterator[str]:
        """One line, if any key that differs from its default had no effect."""
        name, given = self._real.algorithm.id, dotted_values(self._real)
        bare = config_from_tree({"algorithm": name, "env.id": "?"})
        plain = dotted_values(with_defaults(bare, defaults))
        unread = given.keys() - self._read - _used_by_networks(algorithm)
        ignored = {key for key in unread if key.startswith(_ALGORITHM_KEYS)}
        if not defaults.sequences:  # but a team's transition has errors to mix too
            ignored |= set(_SEQUENCE_KEYS[: None if algorithm.spec.players == 1 else -1])
            # Among its own defaults, these mean that it lacks `items = "sequences"`.
            plain |= {key: dotted_values(bare)[key] for key in (*_SEQUENCE_KEYS, *_CORE_KEYS)}
        if keys := [key for key in given if key in ignored and given[key] != plain[key]]:
            recurrent = "rdpg" if name == "dpg" else "r2d2"
            advice = f' Sequences and memory need algorithm={recurrent}, or items = "sequences".'
            needed = not defaults.sequences and {*_SEQUENCE_KEYS, *_CORE_KEYS} & set(keys)
            yield f"{name} ignores {', '.join(keys)}.{advice * bool(needed)}"


def _used_by_networks(algorithm: Algorithm) -> set[str]:
    used = set()
    for network in [one for one in algorithm.modules() if isinstance(one, Network)]:
        spec = network.spec
        names = ["hidden", "layer_norm", "encoder", *["output_scale"] * bool(network.values)]
        names += ["scale_factor"] * (network.unit is not None)
        if not spec.custom_encoder:
            names += _ENCODER_KEYS
            used.add("team.card_beliefs")
        if algorithm.items == "sequences":
            names += [
                "core",
                *["lstm", "lstm_layers"] * bool(spec.core_size and spec.core.built_in),
            ]
            names += ["normalize_inputs"] * bool(spec.core_size)
        used |= {f"agent.network.{name}" for name in names}
    return used
