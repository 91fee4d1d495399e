"""The whole configuration. Its sections give each key a type, a range, a default and a text."""

import operator
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ..core.figures import MAX_NAMES
from .agent import AgentConfig, TeamConfig
from .cluster import ClusterConfig
from .env import EnvConfig
from .fields import AlgorithmName, Count, Section, built_in
from .import_paths import ImportPath
from .roles import ActorsConfig, InferenceConfig, LearnerConfig, ReplayConfig
from .run import CheckpointConfig, EvaluationConfig, StartConfig, StopConfig
from .self_play import SelfPlayConfig, function_paths

_TRAINING_PARTS = ("actors.exploration", "learner.optimizer")  # which playing never runs
# The keys that name a part of the agent, as `NAME` or as `{id: NAME, kwargs: {…}}`.
AGENT_PARTS = (
    "algorithm",
    "agent.network.encoder",
    "agent.network.core",
    "agent.network.head",
    *_TRAINING_PARTS,
)
# What `env.single_copy` needs. Its actor scores with a network of its own, on the same game.
_SINGLE_COPY = {"actors.count": 1, "actors.inference": "local", "team.other_play": False}
_READERS_OF_LEARNER, _READERS_PER_RELAY = 8, 256  # of the weights, at most


class Config(Section):
    algorithm: AlgorithmName = built_in("apex")
    """`apex`, `r2d2` where the agent needs memory, or [`novelty`](algorithms.md#hard-exploration)
    where rewards are hard to find. For [fine continuous actions](algorithms.md#dpg), `dpg`, or
    `rdpg` with memory. [On-policy](on-policy.md): `ppo`, `recurrent_ppo` or `impala`. For
    [self-play](self-play.md), `mmd`. Or [your own class](writing-an-algorithm.md). Its options go
    in `algorithm.kwargs`."""
    seed: Annotated[Count, Field(ge=0)] = 0
    """Seeds the network, the environments, exploration and sampling."""
    env: EnvConfig
    agent: AgentConfig = AgentConfig()
    team: TeamConfig = TeamConfig()
    self_play: SelfPlayConfig = SelfPlayConfig()
    actors: ActorsConfig = ActorsConfig()
    inference: InferenceConfig = InferenceConfig()
    replay: ReplayConfig = ReplayConfig()
    learner: LearnerConfig = LearnerConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    start: StartConfig = StartConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    stop: StopConfig = StopConfig()
    cluster: ClusterConfig = ClusterConfig()

    @property
    def import_paths(self) -> list[tuple[str, ImportPath]]:
        """All that is imported by name, each with its key."""
        found = []
        for key, env in (("env", self.env), ("evaluation.env", self.evaluation_env)):
            found += [(f"{key}.wrappers", one) for one in env.wrappers]
            found += [(f"{key}.id", ImportPath(env.id))] * (":" in env.id)
        return found + self.agent_import_paths + self.opponent_paths

    @property
    def opponent_paths(self) -> list[tuple[str, ImportPath]]:
        """The user's functions that play against the agent, each with its key."""
        return [(key, path) for key, name in self.fixed_players for path in function_paths([name])]

    @property
    def fixed_players(self) -> list[tuple[str, str]]:
        """The names of all opponents, each with its key."""
        trained = [("self_play.opponents", one.player) for one in self.self_play.opponents]
        return trained + [("evaluation.opponents", name) for name in self.evaluation.opponents]

    @property
    def evaluation_env(self) -> EnvConfig:
        """The environment on which scores are made: `evaluation.env` laid over `env`."""
        return self.env.for_evaluation(self.evaluation.env) if self.evaluation.env else self.env

    @property
    def figure_names(self) -> list[str]:
        """The figures from `info` that it names."""
        named = [self.evaluation.metric, *self.env.metrics, *self.evaluation_env.metrics]
        return list(dict.fromkeys(filter(None, named)))[:MAX_NAMES]

    @property
    def demonstrated_items(self) -> int:
        """How many items of each learner's part of a batch are demonstrations."""
        part = self.learner.batch_size // self.learner.count
        return max(1, round(self.start.share * part)) if self.start.demonstrations else 0

    @property
    def agent_import_paths(self) -> list[tuple[str, ImportPath]]:
        """The user's classes that make up the agent, each with its key."""
        named = [(key, operator.attrgetter(key)(self)) for key in AGENT_PARTS]
        return [(key, path) for key, path in named if path and not path.built_in]

    @property
    def played_parts(self) -> list[ImportPath]:
        """The user's classes in an agent that plays."""
        return [path for key, path in self.agent_import_paths if key not in _TRAINING_PARTS]

    @property
    def processes(self) -> dict[str, int]:
        """How many each role has. Roles come after those that they need."""
        servers = self.inference.count * (self.actors.inference == "remote")
        readers = servers or self.actors.count
        needed = -(-readers // _READERS_PER_RELAY) if readers > _READERS_OF_LEARNER else 0
        return {
            "replay": self.replay.shards,
            "learner": self.learner.count,
            "relay": needed if self.learner.relays is None else self.learner.relays,
            "inference": servers,
            "actor": self.actors.count,
            "evaluator": int(self.scoring_role == "evaluator"),
        }

    @property
    def scoring_role(self) -> Literal["actor", "evaluator"]:
        """The role that plays the run's evaluations."""
        return "actor" if self.env.single_copy else "evaluator"

    @model_validator(mode="after")
    def _fit_single_copy(self) -> Self:
        if self.evaluation_env != self.env and self.env.single_copy:  # the first also checks it
            raise ValueError("evaluation.env: with env.single_copy, there is no second environment")
        if not self.env.single_copy:
            return self
        if wrong := [
            f"{key}={str(value).lower()}"
            for key, value in _SINGLE_COPY.items()
            if operator.attrgetter(key)(self) != value
        ]:
            raise ValueError(f"env.single_copy: also needs {' '.join(wrong)}")
        workers = min(1, self.actors.workers)
        return self.replacing({"actors.envs": 1, "actors.workers": workers, "evaluation.envs": 1})


def _fields_of(section: type[Section], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, field in section.model_fields.items():
        yield prefix + name, field
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from _fields_of(field.annotation, f"{prefix}{name}.")


FIELDS = dict(_fields_of(Config))  # pydantic's field for every dotted key, sections included
SECTIONS = tuple(dict.fromkeys(key.rpartition(".")[0] for key in FIELDS if "." in key))
