"""A network treats a set's items alike, and takes nothing from their order or their padding."""

import copy
import functools
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.item_sets import box, spec_with
from support.rig import plan_of

from qtroupe.agents.batch import ALONE
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.configs.loading import load_config
from qtroupe.core.leaves import MASK

JOBS, KINDS, CREW, CLOCK = (f"observation['{one}']" for one in ("jobs", "kinds", "crew", "clock"))
OF_JOBS, OF_CREW = "present['jobs']", "present['crew']"
SETS = {OF_JOBS: (JOBS, KINDS), OF_CREW: (CREW,)}
BEFORE = 3  # actions before the items: two further ones, and that for when nothing is legal
algorithms = pytest.mark.parametrize("algorithm", ["apex", "r2d2", "ppo", "recurrent_ppo"])


@functools.cache
def agent_of(algorithm):
    fields = {"jobs": box(9, 3), "kinds": spaces.MultiDiscrete([3] * 9, start=[1] * 9)}
    fields |= {"crew": spaces.Sequence(box(2), stack=True), "clock": box(2)}
    spec = spec_with(fields, 11, jobs={"pick": True, "fields": ["kinds"], "padding": 1})
    sizes = {"hidden": [16], "item_hidden": [16, 16], "lstm": 16, "normalize_inputs": True}
    settings = {"agent.network": sizes, "actors.envs": 2, "learner.device": "cpu"}
    return plan_of(load_config({"env.id": "any", "algorithm": algorithm} | settings), spec).agent


def network_of(algorithm, calibrated=True):
    """With random weights, since a last layer may start at 0."""
    network, generator = PolicyRunner(agent_of(algorithm)).network, torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weights in network.parameters():
            weights.copy_(0.3 * torch.randn(weights.shape, generator=generator))
    return calibrate(network, rows_of(seed=1)) if calibrated else network


@torch.no_grad()
def calibrate(network, rows):
    flat = {name: one.flatten(0, 2) for name, one in rows.items()}
    network.survey(flat, ALONE.gather)
    network.observe(flat, flat["reward"], ALONE.gather)
    return network


def rows_of(most=6, seed=0):
    """`[time, batch, player]` rows in the agent's form, with 0 to `most` items in 6 slots."""
    rng, shape = np.random.default_rng(seed), (3, 8, 2)
    jobs, crew = np.arange(6) < rng.integers(most + 1, size=(2, *shape, 1))
    legal = np.concatenate([np.ones((*shape, BEFORE), bool), jobs], -1)
    rows = {OF_JOBS: jobs, OF_CREW: crew, MASK: legal & (rng.random(legal.shape) < 0.7)}
    rows[JOBS] = rng.normal(50, 9, (*shape, 6, 3)).astype("f") * jobs[..., None]
    rows[CREW] = rng.normal(size=(*shape, 6, 2)).astype("f") * crew[..., None]
    rows[KINDS], rows[CLOCK] = rng.integers(1, 4, jobs.shape) * jobs, rng.random((*shape, 2), "f")
    rows["previous_action"], rows["reward"] = rng.integers(-1, 9, shape), rng.random(shape, "f")
    return {name: torch.from_numpy(one) for name, one in rows.items()}


def moved(rows, width, junk=False):
    """The items in random slots among `width`, and the new place of each old action."""
    rng, rows = np.random.default_rng(2), rows.copy()
    for flags, names in SETS.items():
        slots = torch.from_numpy(rng.random((*rows[flags].shape[:3], width)).argsort())
        for name in (flags, *names):
            old = rows[name]
            wide = torch.cat([old, old.new_zeros(*old.shape[:3], width - 6, *old.shape[4:])], 3)
            new = wide.take_along_dim(slots.view(*slots.shape, *[1] * (old.dim() - 4)), 3)
            if junk and name != flags:
                new[~rows[flags]] = 1000
            rows[name] = new
        if flags == OF_JOBS:
            first = torch.arange(BEFORE).expand(*slots.shape[:3], -1)
            places = torch.cat([first, BEFORE + slots.argsort()[..., :6]], -1)
    mask = torch.zeros(*places.shape[:3], BEFORE + width, dtype=torch.bool)
    previous = rows["previous_action"]
    other = places.gather(-1, previous.clamp(min=0)[..., None])[..., 0].where(previous >= 0, -1)
    return rows | {MASK: mask.scatter(-1, places, rows[MASK]), "previous_action": other}, places


def results(network, rows, places=None):
    """The outputs of legal actions, the other outputs, the state, and the gradients."""
    shape = network.state_shape
    outputs, state = network(rows, shape and torch.zeros(*rows["reward"].shape[1:], *shape))
    for name in [name for name, one in outputs.items() if one.shape == rows[MASK].shape]:
        legal = outputs[name].where(rows[MASK], 0)
        outputs[name] = legal if places is None else legal.gather(-1, places)
    loss = sum(one.sin().mean() for one in outputs.values())
    gradients = torch.autograd.grad(loss, [*network.parameters()], materialize_grads=True)
    return outputs, state, gradients


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=2e-4)


def every_slot():
    """As in an export, or on a GPU."""
    return mock.patch.object(torch.compiler, "is_exporting", lambda: True)


@algorithms
@pytest.mark.parametrize(("width", "junk"), [(6, False), (20, False), (20, True)])
def test_order_padding_and_layout_change_no_output_and_no_gradient(algorithm, width, junk):
    network, rows = network_of(algorithm), rows_of()
    wanted = results(network, rows)
    assert_same(results(network, *moved(rows, width, junk)), wanted)
    with every_slot():
        assert_same(results(network, *moved(rows, width, junk)), wanted)


@algorithms
@pytest.mark.parametrize("name", [JOBS, KINDS, CREW, CLOCK])
def test_an_items_score_depends_on_every_field_and_on_other_items(algorithm, name):
    network, rows = network_of(algorithm), rows_of()
    changed = rows[name].clone()
    changed[:, :, :, -1 if name == CLOCK else 2] = 2
    scores = (results(network, one)[0] for one in (rows, rows | {name: changed}))
    before, after = (
        one.get("q", one.get("logits"))[..., BEFORE : BEFORE + 2].diff() for one in scores
    )
    assert (before - after)[rows[MASK][..., BEFORE : BEFORE + 2].all(-1)].abs().max() > 2e-5


@algorithms
def test_a_set_gets_the_same_outputs_in_any_batch_even_of_only_empty_sets(algorithm):
    network, rows, empty = network_of(algorithm), rows_of(), rows_of(most=0)
    outputs, _, gradients = results(network, empty)
    assert all(one.isfinite().all() for one in (*outputs.values(), *gradients))
    both = results(network, {name: torch.cat([empty[name], rows[name]], 1) for name in rows})[0]
    assert_same({name: one[:, :8] for name, one in both.items()}, outputs)
    assert_same({name: one[:, 8:] for name, one in both.items()}, results(network, rows)[0])


@pytest.mark.parametrize("algorithm", ["apex", "recurrent_ppo"])
def test_statistics_are_shared_over_items_and_take_nothing_from_padding(algorithm):
    blank, rows = network_of(algorithm, calibrated=False), rows_of()

    def after(*batches):
        return functools.reduce(calibrate, batches, copy.deepcopy(blank))

    plain = after(rows)
    assert_same(after(moved(rows, 20, junk=True)[0]).statistics(), plain.statistics())
    # Other units change nothing, which they would if the zeros of padding had counted.
    other = rows | {JOBS: (rows[JOBS] * 8 - 900) * rows[OF_JOBS][..., None]}
    assert_same(results(after(other), other)[0], results(plain, rows)[0])
    empty = rows | {name: one for name, one in rows_of(most=0).items() if name != CLOCK}
    empty["reward"] = rows["reward"]
    assert_same(results(after(empty, rows, empty), rows)[0], results(plain, rows)[0])


@pytest.mark.parametrize("first", [0, 6], ids=["empty", "filled"])
def test_a_runner_with_tapes_follows_the_items(first):
    plain, taped = (PolicyRunner(agent_of("apex"), taped=one) for one in (False, True))
    taped.load(plain.export())
    for seed in range(40):
        rows = {
            name: one[0].numpy() for name, one in rows_of(first if seed < 36 else 6, seed).items()
        }
        assert_same(*(one.forward(rows, None, False).outputs for one in (taped, plain)))
