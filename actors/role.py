"""Builds the roles on the acting side. Only those that hold a network import torch."""

from typing import TYPE_CHECKING

from ..core import seeds
from ..envs.multiagent.seats import SeatEnvs
from ..envs.stagger import staggered
from ..evaluation.evaluator import Evaluator
from ..evaluation.role import make_scorer, open_role_envs
from ..processes.child import dismiss_spares
from ..protocol.clients import ReplayWriter
from ..protocol.weights import Relay
from ..roles.gpus import gpu_place
from ..roles.place import LEARNER, Building, Place, Plan, Work
from .actor import Actor, Curriculum, Interaction, SharedInteraction
from .builder import ChunkBuilder
from .inference import Batcher, Inference, LocalInference, RemoteInference
from .opponents import make_opponents
from .rollouts import rollout_builder
from .shipping import ChunkShipper, RolloutShipper, Shipper

if TYPE_CHECKING:
    from ..agents.policy.runner import PolicyRunner


def build_actor(place: Place) -> Building[Work]:
    """An actor, with a network unless inference is remote. It scores too, if no evaluator can."""
    plan, config, member, index = place.plan, place.config, place.member, place.index
    actors, lease, policy = config.actors, place.welcome.lease, None
    if actors.inference != "remote":
        policy = acting_policy(plan, "cpu", timed=place.timed)
        place.announce_device("acting")
    seed = seeds.training_seed(config.seed, lease, actors.envs)
    pool = {"workers": actors.workers, "seed": seed, "timeout": config.cluster.timeout}
    # A rollout ends at a moment when no environment has an action under way.
    envs = open_role_envs(place, actors.envs, buffers=1 if plan.has_rollouts else 2, **pool)
    dismiss_spares()  # Atari's workers are threads
    member.scores = config.scoring_role == "actor"
    source = LEARNER if policy else f"inference-{index % config.inference.count}"
    shard = f"replay-{index % config.replay.shards}"
    yield from place.wait_for(source, shard)

    if policy:
        inference = LocalInference(policy, place.read_weights(relay=index))
    else:
        inference = RemoteInference(member.transport, member.locate(source))
    if isinstance(envs, SeatEnvs):
        envs.opponents = make_opponents(place, envs.tables)
    curriculum = Curriculum(envs, place.run_steps, place.timed)
    rationed = config.stop.env_steps or config.evaluation.schedule == "grid"
    claim = member.claim if rationed else None
    replay = ReplayWriter(member.transport, member.locate(shard), index, member.incarnation)
    evaluator = Evaluator(place, make_scorer(plan, envs, lease)) if member.scores else None
    kind = SharedInteraction if evaluator else Interaction
    rng = seeds.generator(config.seed, "stagger", lease)
    played = staggered(envs, rng) if actors.stagger else envs
    interaction = kind(plan.agent, plan.facts.algorithm, played, index, lease)
    actor = Actor(
        interaction, inference, make_shipper(plan, inference, replay), claim, curriculum, evaluator
    )
    return Work(
        actor.step, lambda: actor.counters() | {"cpu_seconds": getattr(envs, "cpu_seconds", 0)}
    )


def make_shipper(plan: Plan, inference: Inference, replay: ReplayWriter) -> Shipper:
    sizes = plan.config, plan.spec, plan.facts.algorithm, plan.config.actors.envs
    if plan.has_rollouts:
        return RolloutShipper(rollout_builder(*sizes), inference, replay, plan.config.agent)
    return ChunkShipper(ChunkBuilder(*sizes), inference, replay)


def build_inference(place: Place) -> Building[Work]:
    import torch

    from ..agents.devices import describe_device

    options = place.config.inference
    if place.timed:  # inline, the threads are the learner's
        torch.set_num_threads(options.threads)
    gpu = gpu_place(place.config, "inference", place.index)
    policy = acting_policy(place.plan, options.device, gpu, place.timed)
    place.announce_device("serving", describe_device(policy.device))
    server = place.listen()
    yield from place.wait_for(LEARNER)
    batcher = Batcher(policy, server, options, place.read_weights(relay=place.index))
    return Work(batcher.step, batcher.counters)


def build_relay(place: Place) -> Building[Work]:
    """The first relay gets its weights from the learner, and the others from the first."""
    server = place.listen()
    yield from place.wait_for(LEARNER)
    relay = Relay(place.read_weights(relay=0 if place.index else None), server, place.run_steps)
    return Work(relay.step, relay.counters)


def acting_policy(
    plan: Plan, device_name: str, place: int = 0, timed: bool = False
) -> "PolicyRunner":
    """With `timed`, it may choose its precision by the clock."""
    from ..agents.devices import choose_device
    from ..agents.policy.runner import PolicyRunner
    from ..agents.tuning import tune_precision

    device = choose_device("inference.device", device_name, place)
    runner = PolicyRunner(plan.agent, device, taped=True)
    tune_precision(runner.algorithm, device, timed)
    return runner
