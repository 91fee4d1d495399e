"""A warm start takes the settings on which its weights depend from the policy that has them.

They take the place of the preset's and of the defaults, which may have been retuned since. The
user's own files and overrides lie on top. No class that the policy names is ever taken.
"""

import contextlib
from pathlib import Path

from ..agents.policy.file import read_policy
from ..agents.spec import HEAD_OPTIONS, AgentSpec
from ..configs.loading import Layers, Overrides, Source, read_layers
from ..configs.schema import Config
from ..configs.sets import named_sets
from ..configs.settings import Settings, apply_pairs, dotted_values, validate
from ..core.errors import ConfigError
from ..storage.files import user_path
from .run_folder import RunFolder
from .stored_run import StoredRun

_VALUES = ("agent.value_rescaling", "agent.reward_clip")
_ACTIONS = ("agent.bins", "agent.joint_limit")
_TEAM = ("team.show_seat", "team.sad", "team.card_beliefs", "team.auxiliary_weight")
# Within `agent.network`.
_LAYERS = ("hidden", "layer_norm", "normalize_inputs", "calendar", "output_scale")
_IMAGES = ("conv", "egocentric", "focus_channel", "focus_radius", "subtract_background")
_CORE = ("core", "lstm", "lstm_layers")


def read_new_layers(source: Source, overrides: Overrides = ()) -> Layers:
    """The layers of a run that does not exist yet."""
    return with_warm_start(read_layers(source, overrides))


def load_new_config(source: Source, overrides: Overrides = ()) -> Config:
    return read_new_layers(source, overrides).load()


def weights_file(name: str) -> Path:
    """The policy file that `start.weights` stands for."""
    path = user_path(name)
    return StoredRun(RunFolder(path)).best_file if path.is_dir() else path


def with_warm_start(layers: Layers) -> Layers:
    """The layers with what the policy of any `start.weights` gives them."""
    # A run that needs the policy is told later what is wrong, and one that exists may not need it.
    with contextlib.suppress(ConfigError):
        name = apply_pairs(layers.inherited, layers.own).get("start.weights")
        if name and isinstance(name, str):
            agent = read_policy(weights_file(name)).agent
            inherited = layers.inherited | _settings_of_weights(agent, layers.inherited)
            return _with_algorithm(layers._replace(inherited=inherited), agent)
    return layers


def _settings_of_weights(agent: AgentSpec, preset: Settings) -> Settings:
    """Only those that had an effect, since a run warns of the others."""
    network, env, names, keys = agent.network, agent.env, [*_LAYERS], [*_VALUES]
    if network.output_scale is None:
        names.append("scale_factor")
    if any(leaf.height_axis is not None for leaf in env.leaves) and not network.custom_encoder:
        names += _IMAGES
    if agent.config.agent.network.core is None:
        names.append("core")
    elif network.core_size and agent.config.agent.network.core.built_in:
        names += _CORE
        keys.append("agent.burn_in")  # whose default goes with the core's
    keys += [f"agent.network.{name}" for name in names]
    keys += [*_ACTIONS * bool(env.action_tree), *_TEAM * bool(env.team)]
    stated = dotted_values(agent.config, only_given=True)
    found = {key: stated[key] for key in keys if key in stated}
    if (stack := max(leaf.stack for leaf in env.leaves)) > 1 or "env.frame_stack" in preset:
        found["env.frame_stack"] = stack
    if env.sets:
        found |= {"env.sets": named_sets(env), "agent.network.item_hidden": [*network.item_hidden]}
    return found


def _with_algorithm(layers: Layers, agent: AgentSpec) -> Layers:
    """The policy's algorithm if it is built in, and the options that shape its head."""
    theirs = agent.config.algorithm
    if theirs.built_in and _algorithm_id(layers.inherited) != theirs.id:
        layers = layers._replace(inherited=layers.inherited | {"algorithm": theirs.id})
    if _algorithm_id(apply_pairs(layers.inherited, layers.own)) != theirs.id:
        return layers
    own = apply_pairs({}, layers.own).get("algorithm")
    given = own.get("kwargs", {}) if isinstance(own, dict) else {}
    names = [name for name in HEAD_OPTIONS if name in theirs.kwargs and name not in given]
    options = tuple((f"algorithm.kwargs.{name}", theirs.kwargs[name]) for name in names)
    return layers._replace(inherited=apply_pairs(layers.inherited, options), options=options)


def _algorithm_id(settings: Settings) -> str:
    named = {key: one for key, one in settings.items() if key == "algorithm"}
    return validate(named | {"env.id": "?"}).algorithm.id
