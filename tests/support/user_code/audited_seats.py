"""Algorithms that write down each row of a game of secrets that they act on, or learn from."""

import numpy as np
import torch
from secret_games import MARK, SPELL, UNIT, append

from qtroupe.agents import IMPALA, PPO, R2D2, Acted, ApeX
from qtroupe.core.teams import SEAT

STACK = 3
SPELLS = np.dtype([(name, "f4") for name in SPELL])
USES = np.dtype([*SPELLS.descr, ("batch_at", "f4"), ("gap", "f4")])
# `gap` lies between the outputs of the actor and of the learner.
STEPS = np.dtype(
    [
        *((name, "f4", (STACK, len(SPELL) + 1)) for name in ("seen", "next")),
        *((name, "f4") for name in ("seat", "action", "returns", "discounts", "gap")),
    ]
)


def frames(observation):
    """`[time, batch, 1, STACK, 5]` whole numbers, with zeros in place of any missing frames."""
    stacks = np.asarray(observation).reshape(*observation.shape[:3], -1, len(SPELL) + 1) * UNIT
    return np.pad(stacks, [(0, 0)] * 3 + [(STACK - stacks.shape[3], 0), (0, 0)])


class _Auditing:
    def explore(self, outputs, context):
        acted, newest = super().explore(outputs, context), frames(context.rows["observation"][None])
        self.note("explored", np.ones(newest.shape[:3], bool), newest, newest[..., -1, :-1])
        return Acted(acted.action, (acted.extras or {}) | {"output": self.summed(outputs)})

    def summed(self, outputs):
        return outputs["value"] if "value" in outputs else outputs["q"].sum(-1)

    def note(self, name, valid, seen, *columns):
        assert seen.shape[2] == 1
        rows = np.concatenate([np.reshape(one, (*valid.shape, -1)) for one in columns], -1)
        append(self.config.env.kwargs["folder"], name, rows[valid & (seen[..., -1, -1] == MARK)])

    def note_steps(self, steps, rows, next_rows, outputs):
        seen, gap = frames(rows["observation"]), self.summed(outputs) - steps.extras["output"]
        others = rows[SEAT.name], steps.action, steps.returns, steps.discounts, gap.detach()
        columns = seen, frames(next_rows["observation"]), *map(np.asarray, others)
        self.note("steps", steps.valid.numpy(), seen, *columns)


class _OnRollouts(_Auditing):
    """Writes down each batch's `steps`, and their `uses` in the updates."""

    def minibatches(self, rollouts):
        self.batch_at, rows = self.updates, rollouts._rows.items()
        now, following = ({name: one[at] for name, one in rows} for at in np.s_[:-1, 1:])
        self.note_steps(rollouts, now, following, rollouts.current_and_next(self.network)[0])
        yield from super().minibatches(rollouts)

    def loss(self, batch):
        with torch.no_grad():
            gap = (self.summed(batch.current(self.network)) - batch.extras["output"]).numpy()
        seen, batch_at = frames(batch.rows["observation"]), np.full_like(gap, self.batch_at)
        self.note("uses", batch.valid.numpy(), seen, seen[..., -1, :-1], batch_at, gap)
        return super().loss(batch)


class _OnTables(_Auditing):
    def loss(self, batch):
        with torch.no_grad():
            self.note_steps(batch, batch.rows, batch.next_rows, batch.current(self.network))
        return super().loss(batch)


class SeatPPO(_OnRollouts, PPO):
    pass


class SeatIMPALA(_OnRollouts, IMPALA):
    pass


class SeatApeX(_OnTables, ApeX):
    pass


class SeatR2D2(_OnTables, R2D2):
    pass


class AlwaysOne(PPO):
    """Explores with action 1, and as an opponent takes action 0."""

    def decide(self, outputs, mask):
        return super().decide(outputs | {"logits": 0 * outputs["logits"]}, mask)

    def explore(self, outputs, context):
        acted = super().explore(outputs, context)
        return Acted(np.where(context.mask[..., 1], 1, acted.action), acted.extras)
