"""Builds the evaluator role, and its parts for whoever else scores."""

from typing import Any

from ..core.errors import RunError
from ..envs.batched import BatchedEnvs
from ..envs.copies import copies_advice, first_index
from ..envs.opening import open_envs
from ..protocol.messages import Rivals
from ..protocol.sockets import Client
from ..roles.place import LEARNER, Building, Place, Plan, Work
from .evaluator import Evaluator, Scorer


def build_evaluator(place: Place) -> Building[Work]:
    envs = open_role_envs(place, scored_at_once(place.plan), scoring=True)
    scorer = make_scorer(place.plan, envs, place.welcome.lease, place.ask_coordinator())
    place.announce_device("evaluating")
    yield from place.wait_for(LEARNER)
    evaluator = Evaluator(place, scorer)
    return Work(evaluator.step, evaluator.counters)


def scored_at_once(plan: Plan) -> int:
    return min(plan.config.evaluation.envs, plan.config.evaluation.episodes)


def make_scorer(
    plan: Plan, envs: BatchedEnvs, lease: int, pool: Client | Rivals | None = None
) -> Scorer:
    from ..agents.policy.runner import PolicyRunner

    runner = PolicyRunner(plan.agent, taped=True)
    return Scorer(plan.config, envs, runner, lease, pool, plan.facts.opponents)


def open_role_envs(place: Place, count: int, **options: Any) -> BatchedEnvs:
    """Opens a role's environments, with the indices of its slot, until the role ends."""
    config, plan = place.config, place.plan
    first = first_index(config, place.member.role, place.index, place.welcome.generation)
    env, spec = plan.evaluation if options.get("scoring") else (config.env, plan.spec)
    try:
        envs = open_envs(env, spec, count, first_index=first, **options)
    except RunError as error:
        error.args = (f"{error}\nAn earlier copy did start. {copies_advice(env)}",)
        raise
    place.cleanup.callback(envs.close)
    return envs
