"""The encoders' shortcuts, each against the plain computation."""

import numpy as np
import pytest
import torch
from support.frozen import FILM, Frozen, reconfigured
from support.rig import plan_for, weights_of
from torch.nn import functional

from qtroupe.agents.batch import ALONE
from qtroupe.agents.graphs.recorded import Tapes
from qtroupe.agents.networks import encoders, patches
from qtroupe.agents.networks.encoders import Flat, build_encoder, encode_leaves
from qtroupe.agents.spec import EncoderPlan
from qtroupe.core.leaves import Leaf
from qtroupe.learner.trainer import Trainer


def scene(share, side=4, count=20):
    """Images that differ from their background in one pixel of this share of the patches."""
    rng = np.random.default_rng(0)
    background = rng.integers(256, size=(3, 4 * side, 5 * side), dtype=np.uint8)
    images = np.stack([background] * count)
    for n, row, column in np.argwhere(rng.random((count, 4, 5)) < share):
        channel, y, x = rng.integers([3, side, side])
        images[n, channel, row * side + y, column * side + x] ^= int(rng.integers(1, 256))
    return torch.from_numpy(images), torch.from_numpy(background).float()


def layer(side=4):
    torch.manual_seed(0)
    return torch.nn.Conv2d(3, 6, side, side)


def plainly(images, background, weight, bias):
    return functional.conv2d(images - background, weight, bias, weight.shape[-1])


def derivatives(convolve, images, background, conv, second=False):
    weights = [*conv.parameters()]
    results = convolve(images, background, conv.weight / 255, conv.bias).relu_()
    found = torch.autograd.grad(results.square().mean(), weights, create_graph=second)
    if second:
        found = torch.autograd.grad(sum(one.square().sum() for one in found), weights)
    return dict(zip(("results", "weight", "bias"), (results.detach(), *found), strict=True))


@pytest.mark.parametrize("second", [False, True])
@pytest.mark.parametrize("side", patches.SIDES)
@pytest.mark.parametrize("share", [0, 0.1, 0.6, 1])
def test_skipping_unchanged_patches_equals_a_convolution(share, side, second):
    images, background = scene(share, side)
    wanted = derivatives(plainly, images, background, layer(side), second)
    spaced, interleaved = images.repeat(1, 2, 1, 1)[:, :3], images.mT.contiguous().mT
    for given in (images, spaced, interleaved):
        ours = derivatives(patches.convolve_patches, given, background, layer(side), second)
        torch.testing.assert_close(ours, wanted, rtol=1e-4, atol=1e-7)


def test_a_tape_follows_the_number_of_changed_patches():
    conv = layer()
    tapes = Tapes(lambda given: derivatives(patches.convolve_patches, *given.values(), conv), 1)
    for share in (0.1, 0.1, 0.2, 0, 1, 0.05):
        images, background = scene(share, count=100)
        ours = tapes({"images": images, "background": background})
        torch.testing.assert_close(ours, derivatives(plainly, images, background, conv))
    assert tapes.replays == 5


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(
    ("shape", "stack", "skips"),
    [((16, 20), 3, True), ((3, 16, 20), 2, True), ((16, 20, 3), 2, False), ((16, 21), 3, False)],
)
def test_the_image_encoder_skips_where_it_can(monkeypatch, shape, stack, skips, normalize):
    network = {"conv": [[5, 4, 4], [4, 2, 1]], "subtract_background": True}
    network["normalize_inputs"] = normalize
    plan = plan_for("Film", {"shapes": [shape]}, env__frame_stack=stack, agent__network=network)
    leaf, rng = plan.spec.leaves[0], np.random.default_rng(0)
    encoder = build_encoder(leaf, plan.agent.network.encoders[0], plan.spec)
    frames = rng.integers(256, size=(2, 7, *leaf.seen_shape), dtype=np.uint8)
    frames = torch.from_numpy(
        np.where(rng.random(frames[0].shape) < 0.002, frames[0], frames[1, 0])
    )
    encoder.survey(frames, ALONE.gather)
    encoder.observe(frames)
    wanted = encoder(frames)
    monkeypatch.setattr(encoders, "SKIPPING_VALUES", 0)
    monkeypatch.setattr(encoders, "SLICE_VALUES", 3 * frames[0].numel())
    assert (encoder.arrange(frames) is frames) == skips
    torch.testing.assert_close(encoder(encoder.arrange(frames)), wanted)


@pytest.mark.parametrize("still", [0, 12])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("algorithm", ["apex", "r2d2"])
def test_updates_that_skip_equal_plain_ones(monkeypatch, transport, algorithm, precision, still):
    network = {"conv": [[5, 4, 4]], "subtract_background": True, "hidden": [16], "lstm": 8}
    settings = {"agent__network": network, "env__frame_stack": 3, "learner__adam_eps": 1.0}
    frozen = Frozen(
        transport, "Film", FILM | {"shapes": [[12, 16]]}, algorithm=algorithm, **settings
    )
    frozen.batch.rows["observation['image0']"][..., :still] = 7
    moves = []
    for fewest in (2**60, 0):
        monkeypatch.setattr(encoders, "SKIPPING_VALUES", fewest)
        trainer = Trainer(reconfigured(frozen.plan.agent, precision=precision))
        before = weights_of(trainer)["encoders.0.layers.0.weight"].copy()
        trainer.update(frozen.batch)
        moves.append(weights_of(trainer)["encoders.0.layers.0.weight"] - before)
    tolerance = 0.01 if precision == "float32" else 0.1
    assert np.linalg.norm(moves[1] - moves[0]) < tolerance * np.linalg.norm(moves[0])


@pytest.mark.parametrize("soft_clip", [False, True])
def test_flat_leaves_are_standardised_together_as_they_are_apart(soft_clip):
    dtypes = [name for name in ("float32", "int64", "bool", "uint8", "float16") for _ in range(3)]
    rng, flats, values = np.random.default_rng(0), [], []
    for i, dtype in enumerate(dtypes):
        shape = [(), (3,), (2, 2)][i % 3]
        plan = EncoderPlan("flat", normalize=i != 14, soft_clip=soft_clip)
        flats.append(Flat(Leaf(path=(str(i),), shape=shape, dtype=dtype), plan))
        drawn = rng.integers(3, size=(50, *shape)) * (i + 1) + 2**40 * (dtype == "int64")
        flats[-1].observe(torch.from_numpy(drawn.astype(dtype)))
        drawn[0] += 5000  # beyond the clip
        values.append(torch.from_numpy(drawn.astype(dtype)))
    parts = list(encode_leaves(flats, values))
    assert len(parts) == 6
    apart = [flat(one) for flat, one in zip(flats, values, strict=True)]
    torch.testing.assert_close(torch.cat(parts, 1), torch.cat(apart, 1))


def test_an_encoder_that_skips_is_exported_as_plain_convolutions(monkeypatch):
    monkeypatch.setattr(encoders, "SKIPPING_VALUES", 0)
    network = {"conv": [[5, 4, 4]], "subtract_background": True}
    plan = plan_for("Film", {"shapes": [[16, 20]]}, env__frame_stack=3, agent__network=network)
    encoder = build_encoder(plan.spec.leaves[0], plan.agent.network.encoders[0], plan.spec)
    images, _ = scene(0.1)
    encoder.survey(images, ALONE.gather)
    program = torch.export.export(encoder, (images,), dynamic_shapes=[{0: torch.export.Dim("n")}])
    assert "patches" not in program.graph_module.code
    torch.testing.assert_close(program.module()(images[:3]), encoder(images[:3]))
