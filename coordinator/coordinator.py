"""The coordinator role: brings the others together, and decides when the run starts and stops.

Phases: `starting` until the roles are ready; `running`; `stopping`, in which the learner hands over
its last weights and the evaluator scores them and the best; `ended`, until replay and the learner
have saved.
"""

import dataclasses
import functools
import hashlib
import logging
import math
import os
import time
from typing import Any

from ..configs.goals import GOALS, goal_reached
from ..configs.schema import Config
from ..protocol import messages as wire
from ..protocol.codec import ProtocolError
from ..protocol.membership import ASK_AGAIN_SECONDS
from ..protocol.messages import Message, Phase, Role
from ..protocol.sockets import Request, Server, unexpected
from ..tracking.metrics import Row
from ..tracking.results import Results
from ..tracking.run_folder import DEMONSTRATIONS, WEIGHTS
from ..tracking.stored_run import StoredRun
from ..tracking.summary import Summary, yardstick
from .budget import Budget
from .roster import Clock, Health, Member, Roster, check_config
from .status import Meter, score_report, status_report, takes_turns

METRICS_SECONDS = 1.0
STRAGGLER_SECONDS = 10.0  # for further actors and the evaluator, once the run could start
EVALUATOR_SILENCE_SECONDS = 120.0  # after which the coordinator scores the last weights itself
INTERRUPT_SECONDS = 4.0  # for the last evaluations after an interrupt
NOTICE_SECONDS = 3.0  # after which the user is told whom the run's end waits for
FAREWELL_SECONDS = 3.0  # for roles to leave an ended run
_MEMBERS_PER_TURN = 50  # larger runs renew their orders and files less often, and nap
_NAP_PER_MEMBER = 5e-5  # seconds, in which requests gather for one turn
_log = logging.getLogger(__name__)


class Coordinator:
    """Admits roles, answers their heartbeats with orders, and moves the run through its phases.

    With `launched`, every role was started along with it, so the run waits for them all.
    `clock` times roles' silences and stalls. An inline run stops it, as a breakpoint is no fault.
    """

    def __init__(
        self,
        config: Config,
        facts: wire.RunFacts,
        results: Results,
        server: Server,
        launched: bool,
        clock: Clock = time.monotonic,
    ) -> None:
        self.config, self.results = config, results
        self.roster = Roster(config, clock)
        self.phase: Phase = "starting"
        self.stop_reason: str | None = None
        self.error: str | None = None
        self.misconfigured = False
        self.items = facts.algorithm.defaults.items
        self.turns = takes_turns(config, self.items)
        self.yardstick = yardstick(config, facts.spec)
        self._facts, self._server, self._launched = facts, server, launched
        # Most roles send the same text, and parsing is slow.
        check = functools.partial(check_config, config, facts.algorithm.defaults)
        self._check_config = functools.lru_cache(1)(check)
        # Of all that a role keeps from the moment it joins, which includes the stop rules.
        kept = config.model_dump(exclude={"cluster", "checkpoint"})
        self._fingerprint = hashlib.sha256(repr(kept).encode()).hexdigest()
        self._health = Health(config, self.roster, launched)
        self._budget = Budget(config, self.roster, results, launched, self.items == "rollouts")
        self._phase_at = time.monotonic()
        self._viable_at: float | None = None
        self._started_at: float | None = None
        self._stopped_at: float | None = None
        self._interrupted_at: float | None = None
        self._spare_seen_at = -math.inf
        self._earlier_seconds, self._turns = 0.0, 0
        self._orders: wire.Orders | None = None  # a cache, since making them takes a while
        self._told: object = None  # the news that every role has been sent
        self._unsaved, self._wait_announced = True, False
        self._confirmed: tuple[float, float | None] | None = None  # the score that met a goal
        stored = _stored_state(results.stored)
        self._resumed = bool(stored)
        if stored:
            self._continue(stored)
        self.meter = Meter(config, self.roster, facts.spec.frames_per_step)
        self.progress: Row = self.meter.read(self.seconds)
        results.note_process("coordinator", 0, os.getpid())

    @property
    def seconds(self) -> float:
        if self._started_at is None:
            return self._earlier_seconds
        return self._earlier_seconds + (self._stopped_at or time.monotonic()) - self._started_at

    @property
    def has_run(self) -> bool:
        """Whether the roles have got to work since this coordinator started."""
        return self._started_at is not None

    @property
    def finished(self) -> bool:
        if self.phase != "ended":
            return False
        if self._health.still_saving():
            return self._health.stalled(scoring_counts=False)
        now = time.monotonic()
        present = [member for member in self.roster.members.values() if member.present]
        spares_know = now > self._spare_seen_at + 3 * ASK_AGAIN_SECONDS
        return (not present and spares_know) or now - self._phase_at > FAREWELL_SECONDS

    @property
    def held(self) -> bool:
        """Whether training waits for the evaluator to catch up with the grid."""
        return self.phase == "running" and self._budget.waits_for_scores

    def assignment(self) -> wire.Assignment | None:
        """The next weights that the evaluator should score, beside those that it fetches itself."""
        return self.results.assignment(self.stop_reason)

    def add_score(self, score: wire.Score) -> None:
        self.results.add_score(score, self.seconds)
        scores = score.mean_return, score.metric
        if score.confirmed and (reason := goal_reached(self.config, *scores)):
            self._confirmed = self._confirmed or scores
            self.stop(reason)
        self._unsaved |= score.final

    def needs(self, role: Role, index: int) -> bool:
        """Whether a new process in this slot would be of use."""
        if self.phase == "stopping":  # only to hand over the weights of its checkpoint
            lacking = self.results.final_weights is None and not self._interrupted_at
            return lacking and (role, index) == ("learner", 0)
        return self.phase != "ended"

    def serve(self, timeout: float) -> None:
        """Answers the requests that come within `timeout`."""
        # Renewing the orders and the files takes a pass over all members.
        self._turns, members = self._turns + 1, len(self.roster.members)
        renew = self._turns % (1 + members // _MEMBERS_PER_TURN) == 0
        if renew:
            self._orders = None
        if members >= _MEMBERS_PER_TURN and self.phase == "running" and not self._server.wait(0):
            time.sleep(min(timeout, _NAP_PER_MEMBER * members))
        self._server.serve(self._handle, timeout)
        if renew:
            self.results.write_processes()
            if self._unsaved:
                self._save_state()

    def step(self, timeout: float) -> None:
        self.serve(timeout)
        if self.phase == "starting":
            self._start_when_ready()
        elif self.phase == "running":
            self._watch()
        elif self.phase == "stopping":
            self._end_when_scored()
        self._announce_wait()
        self._spread_news()

    def discount_pause(self, seconds: float) -> None:
        """Takes the time for which the whole run was paused off its clock."""
        if self._started_at and not self._stopped_at:
            self._started_at += seconds

    def excuse_stall(self) -> None:
        """Says that the run waits for something which is sure to come or to fail."""
        if self.phase in ("starting", "running"):
            self._health.excuse_stall()

    def stop(self, reason: str) -> None:
        """Ends the run in order. Only the first reason counts."""
        if self.stop_reason is None:
            self.stop_reason = reason
            self._enter("stopping" if self.phase == "running" else "ended")
            self._save_state()

    def interrupt(self) -> None:
        self._interrupted_at = self._interrupted_at or time.monotonic()
        self.stop("interrupted")

    def dismiss(self) -> None:
        """Ends the run now, with no last evaluation."""
        if self.phase == "running":
            self.stop_reason = "seconds"
            self._enter("ended")

    def fail(self, error: str, misconfigured: bool = False) -> None:
        """Ends the run with an error. Only the first counts, since later ones follow from it."""
        if self.error is None:
            self.error, self.stop_reason = error, "failed"
            self.misconfigured = misconfigured and self._started_at is None
            self._enter("ended")

    def conclude(self) -> Summary:
        """Writes the results. A run whose state was not saved has failed."""
        if problem := self._health.last_word():
            self.error = f"{self.error}\nAlso, {problem}" if self.error else problem
            self.stop_reason = "failed"
        self._save_state()
        progress, histograms = self.meter.read(self.seconds), self.meter.histograms()
        return self.results.conclude(progress, self.stop_reason or "failed", self.error, histograms)

    def _continue(self, stored: dict[str, Any]) -> None:
        # Roles that hold an earlier config must start anew.
        same = not self._launched and stored["config"] == self._fingerprint
        self.roster.restore(stored["roster"], keep_members=same)
        self._earlier_seconds = stored["seconds"]
        covered = stored["grid_covered"]
        self.results.grid.cover(self.roster.env_steps if covered is None else covered)
        for member in self.roster.members.values():
            self.results.note_process(member.role, member.index, member.pid)
        if stored["stop_reason"] in GOALS:
            self._confirmed = self.results.stored.confirmed_score
        reached = self._confirmed and goal_reached(self.config, *self._confirmed)
        if reason := reached or self._spent():
            self.stop_reason, self.phase = reason, "stopping"
            if not (stored["handed_over"] and self.results.recall_final_weights()):
                return
            self.phase = "ended"
            if not self._launched:  # stay a moment, for roles that are started along with it
                self._spare_seen_at = time.monotonic() + FAREWELL_SECONDS

    def _save_state(self) -> None:
        self._unsaved, grid, steps = False, self.results.grid, self.roster.env_steps
        state = {
            "config": self._fingerprint,
            "seconds": self.seconds,
            "stop_reason": self.stop_reason,
            "confirmed": self._confirmed,
            "handed_over": self.results.final_weights is not None,
            "had_checkpoint": self._had_checkpoint(),
            "grid_covered": grid.covered if grid.due(steps) else max(grid.covered, steps),
            "roster": self.roster.export(),
        }
        self.results.save_state(state)

    def _had_checkpoint(self) -> bool:
        return self.results.had_checkpoint or self.roster.total("learner", "checkpointed") > 0

    def _handle(self, message: Message, request: Request) -> Message:
        match message:
            case wire.Register():
                return self._register(message)
            case wire.Heartbeat():
                self._take_beat(self.roster.hear(message), message, request)
                return self._current_orders()
            case wire.Claim():
                actor = self.roster.mark_alive(message.incarnation)
                return wire.Grant(env_steps=self._budget.grant(actor, message.env_steps))
            case wire.GridWeights():
                if message.multiple == self._weights_due():
                    self._budget.take_weights(message.weights)
                    self._unsaved, self._orders = True, None
                return wire.Done()
            case wire.GetAssignment():
                return self.assignment() or wire.Done()
            case wire.GetRivals():
                return self.results.pool.answer(message)
            case wire.Score():
                self.roster.mark_alive(message.incarnation)
                self.add_score(message)
                return wire.Done()
            case wire.Leave():
                self._part(self.roster.hear(message), message)
                return wire.Done()
            case wire.GetStatus():
                rates, own = self.meter.rates, {"coordinator_refused": self._server.refused}
                report = status_report(
                    self.roster, self.phase, self.progress, rates, self.held, self.turns
                )
                scores = score_report(self.results, self.seconds) | self.yardstick
                return wire.Status(report=report | scores | own)
        raise unexpected(message, "the coordinator")

    def _take_beat(self, member: Member, beat: wire.Heartbeat, request: Request) -> None:
        if member.left:
            return
        if member.addresses != beat.addresses:
            self._orders = self._told = None
        member.last_beat, member.long_call = request, beat.long_call
        member.ready, member.addresses = beat.ready, beat.addresses
        # A claim may have overtaken this heartbeat.
        steps = max(member.env_steps, beat.counters.get("env_steps", 0))
        if steps > member.env_steps:
            member.moved_at = member.heard_at
        member.counters = beat.counters | {"env_steps": steps}

    def _current_orders(self) -> wire.Orders:
        if self._orders is None:
            stop = self.config.stop
            self._orders = wire.Orders(
                phase=self.phase,
                addresses=self.roster.addresses(),
                env_steps=self.roster.env_steps,
                steps_used=self.roster.env_steps / (stop.env_steps or math.inf),
                seconds_used=self.seconds / (stop.seconds or math.inf),
                beat_seconds=self.roster.beat_seconds,
                cut_off=self.roster.lacks_all("replay") or self.roster.lacks_all("inference"),
                interrupted=self.stop_reason == "interrupted",
                error=self.error,
                **self._scoring_orders(),
            )
        return self._orders

    def _scoring_orders(self) -> dict[str, Any]:
        return {
            "weights_due": self._weights_due(),
            "held": self.held,
            "assigning": self.assignment() is not None,
        }

    def _weights_due(self) -> int | None:
        """The grid's multiple that waits for its weights. One at the run's end gets the final."""
        grid = self.results.grid
        due = self.phase == "running" and grid.every and grid.due(self.roster.env_steps)
        return grid.next_multiple if due and not self._spent() else None

    def _spread_news(self) -> None:
        """Answers each role's last heartbeat again if there is news, so that it need not wait."""
        if (news := (self.phase, self.error, self._scoring_orders())) == self._told:
            return
        self._told, self._orders = news, None
        for member in self.roster.members.values():
            if member.last_beat and not member.left:
                self._server.reply(member.last_beat, self._current_orders())

    def _register(self, request: wire.Register) -> Message:
        known = request.incarnation in self.roster.members
        if not (known or self.needs(request.role, request.index or 0)):
            return self._current_orders()
        own = request.own if self._resumed else None
        config = None if request.config is None else self._check_config(request.config, own)
        member = self.roster.admit(request)
        if member is None:
            self._spare_seen_at = time.monotonic()
            return wire.Wait()
        if not known:
            self._orders = None
            if member.role == "learner":  # its predecessor's weights were not the last after all
                self.results.final_weights = None
            self._unsaved = True
            self.results.note_process(member.role, member.index, member.pid)
        restores = (member.role, member.index) == ("learner", 0)
        origin = {kind: archive.arrays for kind, archive in self.results.origin.items()}
        return wire.Welcome(
            run_id=self.results.run_id,
            index=member.index,
            lease=member.lease,
            generation=0 if self._launched else member.restarts,  # a supervisor has killed them
            has_trained=self.roster.total("learner", "updates") > 0,
            resumed=self._resumed,
            had_checkpoint=self._had_checkpoint(),
            policy=self.results.newest_weights if restores else None,
            start_weights=origin.get(WEIGHTS) if restores else None,
            demonstrations=origin.get(DEMONSTRATIONS) if member.role == "learner" else None,
            config=config,
            facts=self._facts,
            stop=self.config.stop.model_dump(),
        )

    def _part(self, member: Member, leave: wire.Leave) -> None:
        if member.left:
            return
        name = member.name
        _log.debug("%s left: %s", name, leave.outcome)
        member.left, member.ready, member.counters = True, False, leave.counters
        member.saved, self._unsaved = leave.saved, True
        scoring_counts = self.phase == "stopping" or self.held
        if leave.outcome == "crashed" and self._health.keeps_crashing(name, scoring_counts):
            self.fail(f"{name} keeps crashing, and the run stands still: {leave.error}")
        # A latecomer on a host that is not set up for the run must not end it for the others.
        alone = leave.outcome == "misconfigured" and self._started_at and not self._launched
        if alone or leave.outcome == "crashed":
            _log.warning("%s: %s", name, leave.error)
        elif leave.error:
            self.fail(f"{name}: {leave.error}", leave.outcome == "misconfigured")
        if leave.weights:
            # However long the learner took, the evaluator gets its time.
            self._interrupted_at = self._interrupted_at and time.monotonic()
            weights = dataclasses.replace(leave.weights, env_steps=self.roster.env_steps)
            try:
                self.results.add_final_weights(weights)
            except ProtocolError as error:
                self.fail(f"{name}: {error}")

    def _announce_wait(self) -> None:
        late = self._stopped_at and time.monotonic() - self._stopped_at > NOTICE_SECONDS
        if late and not self._wait_announced and (awaited := self._health.still_saving()):
            self._wait_announced = True
            _log.warning(
                "waiting for %s to finish and save. Interrupting %s gives that up.",
                " and ".join(awaited),
                "again" if self._interrupted_at else "twice",
            )

    def _enter(self, phase: Phase) -> None:
        _log.debug("%s", phase)
        if self.phase == "running":
            self._health.expect_saves()
        self.phase, self._phase_at, self._orders = phase, time.monotonic(), None
        self._health.excuse_stall()
        if phase == "running":
            self._started_at = self._phase_at
        else:
            self._stopped_at = self._stopped_at or self._phase_at

    def _spent(self) -> str | None:
        stop = self.config.stop
        if stop.env_steps and self.roster.env_steps >= stop.env_steps:
            return "env_steps"
        return "seconds" if stop.seconds and self.seconds >= stop.seconds else None

    def _start_when_ready(self) -> None:
        missing, now = self.roster.missing(), time.monotonic()
        missing.pop("relay", None)  # its readers can do without
        viable = missing.keys() <= {"actor", "evaluator"}
        viable &= missing.get("actor", 0) < self.roster.slots["actor"]
        self._viable_at = (self._viable_at or now) if viable else None
        overdue = self._viable_at and now - self._viable_at > STRAGGLER_SECONDS
        if not missing or (overdue and not self._launched):
            self._enter("running")
        elif self._health.stalled(scoring_counts=False):
            self.fail(f"not ready within cluster.timeout: {', '.join(missing)}")

    def _watch(self) -> None:
        if reason := self._spent():
            self.stop(reason)
        elif self.seconds >= self.progress["seconds"] + METRICS_SECONDS:
            self.progress = self.meter.read(self.seconds)
            self._save_state()  # first, so that no restart can take the curves back
            self.results.write_metrics("progress", self.progress, self.meter.histograms())
            if name := self._health.lost_server():
                self.fail(f"{name} did not return within cluster.timeout")
            if self._health.stalled(scoring_counts=self.held):
                missing = ", ".join(self.roster.missing()) or "no role"
                self.fail(f"no step and no update within cluster.timeout, with {missing} missing")

    def _end_when_scored(self) -> None:
        evaluators = [m for m in self.roster.members_of(self.config.scoring_role) if not m.left]
        unscorable = not any(m.silence < EVALUATOR_SILENCE_SECONDS for m in evaluators)
        waited = time.monotonic() - self._interrupted_at if self._interrupted_at else 0
        scored = self.results.final_weights and not self.assignment()
        given_up = waited > INTERRUPT_SECONDS and not self._health.still_saving()
        if scored or given_up or (self.results.final_weights and unscorable):
            self._enter("ended")
        elif self._health.stalled(scoring_counts=True):
            self.fail("the final weights were not handed over and scored within cluster.timeout")


def _stored_state(run: StoredRun) -> dict[str, Any] | None:
    """The newest whole state. If all are lost, the metrics or the summary give the totals."""
    if run.state or not run.progress:
        return run.state
    progress, summary = run.progress, run.summary
    totals = {
        "actor": {"env_steps": progress["env_steps"], "episodes": progress.get("episodes", 0)},
        "learner": {"updates": progress["updates"]},
    }
    return {
        "config": None,
        "seconds": progress["seconds"],
        "stop_reason": summary and summary.stop_reason,
        "handed_over": summary is not None and not summary.error,
        "grid_covered": None,
        "roster": {"members": {}, "retired": totals, "starts": {}, "next_lease": {}},
    }
