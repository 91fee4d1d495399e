"""The coordinator role: brings the others together, and decides when the run starts and stops.

Phases: `starting` until the roles are ready; `running`; `stopping`, in which the learner hands over
its last weights and the evaluator scores them; `ended`.
"""

import logging
import math
import os
import time

from ..core.files import write_json
from ..protocol import messages as wire
from ..protocol.codec import ProtocolError
from ..protocol.membership import ASK_AGAIN_SECONDS
from ..protocol.messages import Message, Phase
from ..protocol.sockets import Request, Server, unexpected
from .agreement import Agreement
from .metrics import Meter, Row
from .plan import Plan
from .results import Results, Summary
from .roster import Clock, Member, Roster
from .run_folder import RunFolder

METRICS_SECONDS = 1.0
STRAGGLER_SECONDS = 10.0  # for further actors and the evaluator, once the run could start
SILENCE_SECONDS = 60.0  # after which replay or the learner counts as dead
INTERRUPT_SECONDS = 4.0  # for the final evaluation after an interrupt
FAREWELL_SECONDS = 3.0  # for roles to leave an ended run

_log = logging.getLogger(__name__)


class Coordinator:
    """With `launched`, every role was started along with it, so the run waits for them all.

    `clock` times roles' silences and stalls. An inline run stops it, as a breakpoint is no fault.
    """

    def __init__(
        self,
        plan: Plan,
        folder: RunFolder,
        server: Server,
        launched: bool,
        clock: Clock = time.monotonic,
    ) -> None:
        self.config = plan.config
        self.roster = Roster(plan.config, clock)
        self.results = Results(folder, plan.blueprint)
        self.phase: Phase = "starting"
        self.progress: Row = {}
        self.stop_reason: str | None = None
        self.error: str | None = None
        self.misconfigured = False
        self._plan, self._folder, self._server, self._launched = plan, folder, server, launched
        self._agreement = Agreement(plan.config)
        self._meter = Meter(self.roster)
        self._processes: dict[tuple[str, int], int] = {}
        self._clock = clock
        self._phase_at, self._active_at = time.monotonic(), clock()
        self._viable_at: float | None = None
        self._started_at: float | None = None
        self._stopped_at: float | None = None
        self._interrupted_at: float | None = None
        self._spare_seen_at = -math.inf
        self._work_done = 0.0
        self.note_process("coordinator", 0, os.getpid())

    @property
    def seconds(self) -> float:
        if self._started_at is None:
            return 0.0
        return (self._stopped_at or time.monotonic()) - self._started_at

    @property
    def finished(self) -> bool:
        if self.phase != "ended":
            return False
        deserted = not any(member.present for member in self.roster.members.values())
        now = time.monotonic()
        spares_know = now > self._spare_seen_at + 3 * ASK_AGAIN_SECONDS
        return (deserted and spares_know) or now - self._phase_at > FAREWELL_SECONDS

    def serve(self, timeout: float) -> None:
        self._server.serve(self._handle, timeout)

    def step(self, timeout: float) -> None:
        self.serve(timeout)
        if self.phase == "starting":
            self._start_when_ready()
        elif self.phase == "running":
            self._watch()
        elif self.phase == "stopping":
            self._end_when_scored()

    def interrupt(self) -> None:
        self._interrupted_at = self._interrupted_at or time.monotonic()
        self._stop("interrupted")

    def fail(self, error: str, misconfigured: bool = False) -> None:
        """The first error is the cause; later ones follow from it."""
        if self.error is None:
            self.error, self.stop_reason = error, "failed"
            self.misconfigured = misconfigured and self._started_at is None
            self._enter("ended")

    def note_process(self, role: str, index: int, pid: int) -> None:
        if self._processes.get((role, index)) != pid:
            self._processes[role, index] = pid
            _log.debug("%s %d has pid %d", role, index, pid)
            rows = [{"role": r, "index": i, "pid": p} for (r, i), p in self._processes.items()]
            write_json(self._folder.processes, rows)

    def conclude(self) -> Summary:
        progress = self._meter.read(self.seconds)
        return self.results.conclude(progress, self.stop_reason or "failed", self.error)

    def _handle(self, message: Message, request: Request) -> Message:
        match message:
            case wire.Register():
                return self._register(message)
            case wire.Heartbeat():
                member = self.roster.hear(message.incarnation)
                if not member.left:
                    member.ready, member.address = message.ready, message.address
                    # A claim may have overtaken this heartbeat.
                    steps = {
                        "env_steps": max(member.env_steps, message.counters.get("env_steps", 0))
                    }
                    member.counters = message.counters | steps
                return self._orders()
            case wire.Claim():
                actor = self.roster.hear(message.incarnation)
                return wire.Grant(env_steps=self.roster.grant(actor, message.env_steps))
            case wire.Score():
                self.roster.hear(message.incarnation)
                self.results.add_score(message, self.seconds)
                if message.confirmed:
                    self._stop("eval_return")
                return wire.Done()
            case wire.GetWeights():
                weights = self.results.final_weights
                if weights is None or weights.version == message.have:
                    return wire.Done()
                return wire.NewWeights(weights=weights)
            case wire.Leave():
                self._part(self.roster.hear(message.incarnation), message)
                return wire.Done()
        raise unexpected(message, "the coordinator")

    def _orders(self) -> wire.Orders:
        return wire.Orders(phase=self.phase, addresses=self.roster.addresses(), error=self.error)

    def _register(self, request: wire.Register) -> Message:
        if self.stop_reason:
            return self._orders()
        self._agreement.check(request.config)
        member = self.roster.admit(request)
        if member is None:
            self._spare_seen_at = time.monotonic()
            hint = " (actors.count)" if request.role == "actor" else ""
            return wire.Wait(reason=f"every {request.role} slot is taken{hint}")
        self.note_process(member.role, member.index, member.pid)

        stop = self.config.stop
        return wire.Welcome(
            index=member.index,
            lease=member.lease,
            spec=self._plan.blueprint.spec,
            stop=stop.model_dump(),
        )

    def _part(self, member: Member, leave: wire.Leave) -> None:
        if member.left:
            return
        _log.debug("%s left: %s", member.name, leave.outcome)
        member.left, member.counters = True, leave.counters
        if leave.error:
            self.fail(f"{member.name}: {leave.error}", leave.outcome == "misconfigured")
        elif leave.outcome == "interrupted" and member.role in ("replay", "learner"):
            self.interrupt()
        if leave.weights:
            try:
                self.results.add_final_weights(leave.weights)
            except ProtocolError as error:
                self.fail(f"{member.name}: {error}")

    def _enter(self, phase: Phase) -> None:
        _log.debug("%s", phase)
        self.phase, self._phase_at = phase, time.monotonic()
        self._active_at = self._clock()
        if phase == "running":
            self._started_at = self._phase_at
        else:
            self._stopped_at = self._stopped_at or self._phase_at

    def _stop(self, reason: str) -> None:
        if self.stop_reason is None:
            self.stop_reason = reason
            self._enter("stopping" if self.phase == "running" else "ended")

    def _start_when_ready(self) -> None:
        missing, now = self.roster.missing(), time.monotonic()
        viable = all(
            missing.get(r, 0) < self.roster.slots[r] for r in ("replay", "learner", "actor")
        )
        self._viable_at = (self._viable_at or now) if viable else None
        overdue = self._viable_at and now - self._viable_at > STRAGGLER_SECONDS
        if not missing or (overdue and not self._launched):
            self._enter("running")
        elif self._stalled():
            self.fail(f"not ready within cluster.timeout: {', '.join(missing)}")

    def _watch(self) -> None:
        stop, seconds = self.config.stop, self.seconds
        if stop.env_steps and self.roster.total("actor", "env_steps") >= stop.env_steps:
            self._stop("env_steps")
        elif stop.seconds and seconds >= stop.seconds:
            self._stop("seconds")
        elif seconds >= self.progress.get("seconds", 0) + METRICS_SECONDS:
            self.progress = self._meter.read(seconds)
            self.results.write_metrics("progress", self.progress)
            self._check_alive("replay", SILENCE_SECONDS)
            self._check_alive("learner", SILENCE_SECONDS)
            if self._stalled():
                self.fail(
                    "no step and no update within cluster.timeout: the actors are gone, "
                    "or stuck in the environment"
                )

    def _stalled(self) -> bool:
        """Heartbeats go on while a role is stuck, so this looks at the work itself."""
        total = self.roster.total
        done = total("actor", "env_steps") + total("learner", "updates")
        if self.phase == "stopping":
            done += total("evaluator", "played_steps")
        if done != self._work_done:
            self._work_done, self._active_at = done, self._clock()
        return self._clock() - self._active_at > self.config.cluster.timeout

    def _check_alive(self, role: wire.Role, seconds: float) -> None:
        if all(member.silence > seconds for member in self.roster.of(role)):
            self.fail(f"no {role} has been heard from for {seconds:g} s")

    def _end_when_scored(self) -> None:
        now = time.monotonic()
        evaluator = any(
            m.silence < SILENCE_SECONDS and not m.left for m in self.roster.of("evaluator")
        )
        handed_over = all(member.left for member in self.roster.of("learner"))
        hurried = self._interrupted_at and now - self._interrupted_at > INTERRUPT_SECONDS
        if self.results.final_return is not None or hurried or (handed_over and not evaluator):
            self._enter("ended")
        elif self._stalled():
            self.fail("the final weights were not evaluated within cluster.timeout")
        elif not handed_over:
            self._check_alive("learner", SILENCE_SECONDS)
