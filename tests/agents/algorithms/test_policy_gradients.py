"""The equations of the on-policy algorithms, against their papers and torch's distributions."""

import numpy as np
import pytest
import torch
from action_envs import CONTINUOUS, SPACES, gymnasium_mask, rows_of
from gymnasium import spaces
from torch.distributions import Categorical, Normal, kl_divergence

from qtroupe.agents.algorithms.distributions import Distribution
from qtroupe.agents.algorithms.policy_gradient import PolicyValueHead
from qtroupe.agents.algorithms.td import gae, vtrace
from qtroupe.agents.batch import Steps
from qtroupe.core.trees import map_tree
from qtroupe.envs.spaces import describe_actions


def column(*values):
    return torch.tensor(values)[:, None, None]


def test_gae_on_literal_numbers():
    """A termination, a final observation, two steps to a truncation, another, and an open end."""
    errors = column(1.0, 2, 99, 4, 8, 99, 16, 32)
    discounts = column(0.5, 0, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5)
    advantages = gae(errors, discounts, errors != 99, trace=0.5)
    assert advantages.flatten().tolist() == [1.5, 2, 0, 6, 8, 0, 24, 32]


def test_vtrace_on_literal_numbers():
    errors, ratios = column(1.0, 2, 4, 99, 8), column(3.0, 0.5, 1, 0, 0.25)
    corrections, advantages = vtrace(errors, column(*[0.5] * 5), ratios, trace=0.5)
    assert corrections.flatten().tolist() == [1.375, 1.5, 4, 0, 2]
    assert advantages.flatten().tolist() == [1.75, 2, 4, 0, 2]


@pytest.mark.parametrize("times", [1, 2, 7, 16])
@pytest.mark.parametrize("trace", [0, 0.7, 1])
def test_gae_and_vtrace_equal_the_sums_in_their_papers(times, trace):
    rng = np.random.default_rng(times)
    errors, valid = rng.normal(size=(times, 5, 2)), rng.random((times, 5, 2)) < 0.85
    discounts = 0.9 * (rng.random((times, 5, 1)) < 0.85)
    ratios = np.exp(rng.normal(size=errors.shape)) * valid

    def sums(weights):
        decays, terms = trace * discounts * weights, weights * errors
        ahead = [(s, range(s, times)) for s in range(times)]
        return np.array([sum(decays[s:t].prod(0) * terms[t] for t in own) for s, own in ahead])

    given = torch.tensor(errors), torch.tensor(discounts)
    assert np.allclose(gae(*given, torch.tensor(valid), trace).numpy(), sums(valid))
    corrections, advantages = (one.numpy() for one in vtrace(*given, torch.tensor(ratios), trace))
    wanted = sums(rho := ratios.clip(max=1))
    assert np.allclose(corrections, wanted)
    following = np.concatenate([wanted[1:], 0 * wanted[:1]])
    assert np.allclose(advantages, rho * (errors + discounts * following))


ALL = SPACES | {"discrete": spaces.Discrete(4, start=-1)}
MASKABLE = [name for name in ALL if name not in (*CONTINUOUS, "counts")]
DRAWS = 2000
every_space = pytest.mark.parametrize(
    ("name", "masked"), [(name, False) for name in ALL] + [(name, True) for name in MASKABLE]
)


@every_space
def test_a_distribution_draws_and_scores_as_those_of_torch(name, masked):
    space, rng = describe_actions(name, ALL[name]), np.random.default_rng(0)
    ours, mask = Distribution(space), None
    if masked:
        flags = np.concatenate(list(rows_of(ALL[name], gymnasium_mask(ALL[name], 1))))
        mask = np.tile(flags > 0, (DRAWS, 1, 1))
    sizes = {"logits": ours.logits, "mean": ours.means, "log_std": ours.means}
    outputs = {key: rng.normal(size=size).astype("f") for key, size in sizes.items() if size}
    outputs = {key: np.tile(one, (DRAWS, 1, 1)) for key, one in outputs.items()}
    acted = ours.sample(outputs, mask, rng)
    tensors, action, extras, mask = map_tree(
        torch.tensor, (outputs, acted.action, acted.extras, mask)
    )
    decision = ours.mode(tensors, mask)

    def dimensions(action, categorical):
        leaves = [one for one in space.leaves if bool(one.sizes) == categorical]
        return torch.cat([one.of(action).reshape(DRAWS, 1, -1) for one in leaves], -1)

    log_prob = entropy = 0
    if ours.logits:
        logits = tensors["logits"] if mask is None else tensors["logits"].where(mask, -torch.inf)
        choices = [size for leaf in space.leaves for size in leaf.sizes]
        parts = [Categorical(logits=one) for one in logits.split(choices, -1)]
        taken, best = (dimensions(one, True).unbind(-1) for one in (action, decision["action"]))
        for part, drawn, mode in zip(parts, taken, best, strict=True):
            log_prob, entropy = log_prob + part.log_prob(drawn), entropy + part.entropy()
            shares = drawn.flatten().bincount(minlength=part.probs.shape[-1]) / DRAWS
            assert torch.allclose(shares, part.probs[0, 0], atol=0.04)
            assert torch.equal(mode, part.mode)
        shown = torch.cat([part.probs for part in parts], -1)
        assert torch.allclose(decision["probabilities"], shown, atol=1e-6)
    if ours.means:
        normal, draw = Normal(tensors["mean"], tensors["log_std"].exp()), extras["draw"]
        log_prob = log_prob + normal.log_prob(draw).sum(-1)
        # No bonus draws a deviation beyond the action's bounds.
        entropy = entropy + Normal(0, normal.stddev.clamp(max=1)).entropy().sum(-1)
        noise = (draw - normal.mean) / normal.stddev
        assert noise.mean(0).abs().max() < 0.08 and (noise.std(0) - 1).abs().max() < 0.08
        assert torch.equal(dimensions(action, False), draw.clamp(-1, 1))
        assert torch.equal(dimensions(decision["action"], False), normal.mean.clamp(-1, 1))
    found = ours.log_prob_and_entropy(tensors, Steps(action, extras, mask, None, None, None))
    for one, wanted in [(extras["log_prob"], log_prob), (found[0], log_prob), (found[1], entropy)]:
        assert one.shape == (DRAWS, 1) and torch.allclose(one, wanted, atol=1e-4)


@every_space
def test_log_probs_and_the_divergence_and_its_gradient_are_those_of_torch(name, masked):
    space, generator = describe_actions(name, ALL[name]), torch.Generator().manual_seed(0)
    ours, mask = Distribution(space), None
    if masked:
        flags = [
            np.concatenate([*rows_of(ALL[name], gymnasium_mask(ALL[name], t))]) for t in (0, 1)
        ]
        mask = torch.tensor(np.array(flags) > 0)
    sizes = {"logits": ours.logits, "mean": ours.means, "log_std": ours.means}
    own, other = (
        {key: torch.randn(2, size, generator=generator) for key, size in sizes.items() if size}
        for _ in range(2)
    )
    inputs, wanted = [one.requires_grad_() for one in own.values()], 0
    if ours.logits:
        choices = [size for leaf in space.leaves for size in leaf.sizes]
        legal = torch.ones(2, ours.logits, dtype=torch.bool) if mask is None else mask
        other["log_probs"] = ours.log_probs(other["logits"], mask)
        assert other["log_probs"].isfinite().all() and not other["log_probs"].exp()[~legal].any()
        wanted = torch.zeros(2)
        for row in range(2):  # torch gets only the legal choices
            for part in torch.arange(ours.logits).split(choices):
                part = part[legal[row, part]]
                p, q = (Categorical(logits=one["logits"][row, part]) for one in (own, other))
                assert torch.allclose(other["log_probs"][row, part], q.logits, atol=1e-6)
                wanted[row] += kl_divergence(p, q)
    if ours.means:
        p, q = (Normal(one["mean"], one["log_std"].exp()) for one in (own, other))
        wanted = wanted + kl_divergence(p, q).sum(-1)
    found = ours.divergence(own, other, mask)
    pairs = zip(*(torch.autograd.grad(one.sum(), inputs) for one in (found, wanted)), strict=True)
    for one, theirs in [(found, wanted), *pairs]:
        assert one.shape == theirs.shape and torch.allclose(one, theirs, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("layer_norm", [False, True])
def test_towers_start_orthogonal_unless_they_have_layer_norm(layer_norm):
    policy = Distribution(describe_actions("discrete", ALL["discrete"]))
    head = PolicyValueHead(6, policy, (16, 16), layer_norm, 1)
    for layer in [*head.policy_layers, *head.value_layers]:
        gains = torch.linalg.svdvals(layer[0].weight)
        assert torch.allclose(gains, torch.tensor(2**0.5), atol=1e-4) != layer_norm
