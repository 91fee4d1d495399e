"""The format of each kind of stored file, and the upgrade of what earlier releases wrote.

Whoever opens a file passes its plain contents through its `Format`, so all other code knows only
today's form. A format's number rises only when earlier releases could no longer read the file. So
a fact that was added in between gets its default here, whatever the number.

Where stored weights depend on an earlier behaviour, a field of `EnvSpec` or `NetworkSpec` keeps
it, such as `detects_masks` and `soft_clip`. The default of such a field is the earlier behaviour.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import ConfigError

Stored = dict[str, Any]  # a file's JSON. That of an archive has its `facts` and its `arrays`.


@dataclass(frozen=True)
class Format:
    """A kind of file, the `number` that this release writes into it, and its upgrade."""

    name: str
    number: int
    upgrade: Callable[[Stored], Stored] = dict

    def check(self, path: Path, stored: Stored) -> None:
        """Raises ConfigError for the file of a later release, and KeyError if it has no number."""
        if not isinstance(found := stored["format"], int) or not 1 <= found <= self.number:
            raise ConfigError(
                f"{path} has format version {found}, and this qtroupe reads up to {self.number}. "
                "Upgrade qtroupe to open it."
            )

    def read(self, path: Path, stored: Stored) -> Stored:
        """The checked contents of the file at `path`, in today's form."""
        self.check(path, stored)
        return self.upgrade(stored)


# Format 1 knew only Q-learning's two networks, and Adam.
_CHECKPOINT_1_PREFIXES = {
    "online": "modules/network.",
    "target": "modules/target.network.",
    "adam": "optimizers/main/",
}


def _upgrade_checkpoint(stored: Stored) -> Stored:
    arrays = stored["arrays"]
    if stored["format"] == 1:
        parts = [(*name.split("/", 1), array) for name, array in arrays.items()]
        arrays = {_CHECKPOINT_1_PREFIXES[part] + key: array for part, key, array in parts}
    added = {"optimizers": {}, "credible_return": 0.0, "plain": {}}
    added["uncalibrated"] = not stored["facts"].get("updates")
    return {"facts": added | stored["facts"], "arrays": arrays}


def _adding_facts(*names: str) -> Callable[[Stored], Stored]:
    """The upgrade of an archive that may lack these facts, which are then unknown."""
    return lambda stored: stored | {"facts": dict.fromkeys(names) | stored["facts"]}


def _upgrade_spec(holder: Stored) -> Stored:
    """Teams once had a field for the one game whose rules were known."""
    spec = holder.get("spec")
    team = spec.get("team") if isinstance(spec, dict) else None
    if isinstance(team, dict) and (parameters := team.pop("hanabi", None)):
        team |= {"game": "hanabi", "parameters": parameters}
    return holder


def _settings_behind(blueprint: Stored) -> Stored:
    """Settings that choose this network. Policy files before format 4 state no others."""
    plans = blueprint["encoders"]
    network = {name: blueprint[name] for name in ("hidden", "layer_norm", "output_scale")}
    network |= {name: blueprint[name] for name in ("lstm", "lstm_layers") if blueprint.get(name)}
    scaled = [blueprint.get("normalize_rewards"), *(plan.get("normalize") for plan in plans)]
    network |= {"normalize_inputs": any(scaled), "encoder": blueprint.get("own_encoder")}
    if focus := next((plan for plan in plans if plan["kind"] == "focus"), None):
        network |= {name: focus[name] for name in ("focus_channel", "focus_radius")}
        network["egocentric"] = focus["focus_channel"] is None
    else:
        kinds = [plan["convolutions"] for plan in plans if plan["kind"] == "image"] or [[]]
        # Only `null` gives each image the layers for its own size.
        network["conv"] = kinds[0] if all(one == kinds[0] for one in kinds) else None
        network["subtract_background"] = any(plan.get("subtract_background") for plan in plans)
    agent = {
        "value_rescaling": blueprint["value_rescaling"],
        "reward_clip": blueprint.get("reward_clip"),
        "custom": blueprint.get("own_agent"),
        "network": network,
    }
    team = {"card_beliefs": any(plan["kind"] == "beliefs" for plan in plans)}
    return {"algorithm": blueprint["algorithm"], "agent": agent, "team": team}


def _upgrade_policy(stored: Stored) -> Stored:
    blueprint = _upgrade_spec(stored["blueprint"])
    settings = _settings_behind(blueprint) if stored["format"] < 4 else stored["settings"]
    for key, value in _FORMER_DEFAULTS.items():
        *sections, name = key.split(".")
        holder = settings
        for section in sections:
            holder = holder.setdefault(section, {})
        holder.setdefault(name, value)
    if custom := settings["agent"].pop("custom", None):
        settings["algorithm"] = _agent_as_algorithm(custom, settings["algorithm"])
    added = {"eval_metric": None, "evaluation": {"standard_error": None, "chosen_by": None}}
    # Before there was an `evaluation`, a file reported the very score that had chosen it.
    return added | stored | {"settings": settings, "held_out": "evaluation" in stored}


RUN = Format("run", 1, _upgrade_spec)  # `run.json`. The oldest have no record of their config.
SWEEP = Format("commands", 1)  # which the oldest sweeps lack
LABELS = Format("labels", 1)
POLICY = Format("policy", 5, _upgrade_policy)
STATE = Format("state", 1, _adding_facts("confirmed", "had_checkpoint", "grid_covered"))
CHECKPOINT = Format("checkpoint", 2, _upgrade_checkpoint)
# Format 1 has its images uncompressed. Only replay's layout tells which columns those are, so
# replay takes a column in either form.
SNAPSHOT = Format("snapshot", 2, _adding_facts("ratio", "alpha"))
ORIGIN = Format("start", 1)

# A run's config has no number, but states every key that its release knew, as a policy's settings
# do. One that lacks these is older than they are, and ran this way. Each key that an algorithm can
# give a default is here, unless the first release had it or it concerns only one process.
_FORMER_DEFAULTS: dict[str, Any] = {
    "env.sets": {},
    "agent.network.item_hidden": [48, 48],
    "agent.network.encoder": None,
    "agent.network.core": "lstm",
    "agent.network.head": None,
    "agent.network.lstm_layers": 1,
    "agent.network.focus_channel": None,
    "agent.network.focus_radius": 4,
    "agent.network.normalize_inputs": False,
    "agent.network.calendar": False,
    "agent.network.conv": None,
    "agent.network.egocentric": False,
    "agent.network.subtract_background": False,
    "agent.network.scale_factor": 1.0,
    "agent.action_gap": 0.0,
    "agent.action_gap_limit": None,
    "agent.bins": 11,
    "agent.joint_limit": 256,
    "agent.munchausen": 0.0,
    "agent.munchausen_temperature": 0.03,
    "agent.reward_clip": None,
    "agent.trace": 0.0,
    "agent.double_q": True,
    "agent.gamma_warmup": 0.0,
    "agent.time_baseline": 0.0,
    "agent.rollout_length": 64,
    "agent.rollout_mode": "overlapped",
    "replay.block_length": None,
    "replay.compression": "zstd",
    "replay.max_bytes": None,
    "replay.max_ratio": None,
    "actors.exploration": None,
    "actors.inference": "local",
    "actors.redraw_epsilon": False,
    "actors.hold": 1,
    "actors.patience": None,
    "actors.stagger": False,
    "actors.epsilon_decay_updates": 0,
    "learner.optimizer": "adam",
    "learner.lr_decay_updates": None,
    "learner.lr_final": 1e-5,
    "learner.lr_schedule": "linear",
    "learner.lr_warmup_updates": 0,
    "learner.relays": None,
    "learner.soft_target": False,
    "evaluation.confirmation_episodes": 100,
    "evaluation.lower_is_better": False,
    "evaluation.metric": None,
    "evaluation.time_limit": None,
    "evaluation.cpu_share": None,
    "evaluation.opponents": ["random"],
    "self_play.pool_share": 0.0,
}


def upgrade_config(stored: dict[str, Any], recorded: Collection[str] = ()) -> dict[str, Any]:
    """A stored run's settings by dotted key, before any check, in today's form.

    `recorded` are the keys in the run's record of its config. Its release knew those, even if the
    user has since deleted them from `config.yaml`.
    """
    former = {key: value for key, value in _FORMER_DEFAULTS.items() if key not in recorded}
    settings = {"evaluation.schedule": "budget"} | former | stored
    if custom := settings.pop("agent.custom", None):
        settings["algorithm"] = _agent_as_algorithm(custom, settings.get("algorithm", "apex"))
        # Before there was a choice of cores, an `Agent` turned the automatic output scale off.
        if "agent.network.core" not in {*recorded, *stored}:
            scale = "agent.network.output_scale"
            settings[scale] = settings.get(scale) or 1.0
    return settings


def _agent_as_algorithm(custom: Any, algorithm: Any) -> Any:
    """Names the class of `agent.custom` as the algorithm, which it becomes when it is ported."""
    own, base = (one if isinstance(one, dict) else {"id": one} for one in (custom, algorithm))
    # Our own base class changed nothing, and DPG never read the key.
    if str(own.get("id")).startswith("qtroupe.") or base.get("id") in ("dpg", "rdpg"):
        return algorithm
    if all(isinstance(one.get("kwargs"), dict) for one in (own, base)):
        return own | {"kwargs": base["kwargs"] | own["kwargs"]}
    return base | own
