"""No single value, code or former task decides an input's scale."""

import copy

import numpy as np
import pytest
import torch
from support.rig import SCALED, plan_for

from qtroupe.agents.networks.encoders import build_encoder
from qtroupe.agents.networks.scales import Standardizer


def fed(*batches, dtype="float32"):
    standardizer = Standardizer(1, dtype)
    for batch in batches:
        standardizer.observe(torch.from_numpy(np.asarray(batch, dtype)))
    return standardizer


def scaled(standardizer, values, dtype="float32"):
    return standardizer(torch.from_numpy(np.asarray(values, dtype))[:, None])[:, 0].numpy()


def normal(seed, count=500):
    return np.random.default_rng(seed).standard_normal(count)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("when", ["first", "later", "always"])
def test_outliers_of_any_size_leave_the_scale_alone(when, seed):
    rng, batches = np.random.default_rng(seed), [normal(10 * seed + one) for one in range(6)]
    for batch in {"first": batches[:1], "later": batches[3:4], "always": batches}[when]:
        batch[:30] = rng.choice([-1, 1], 30) * 10 ** rng.uniform(2, 38, 30)
    clean = fed(*(batch[abs(batch) < 50] for batch in batches))
    assert scaled(fed(*batches), [-1, 1]) == pytest.approx(scaled(clean, [-1, 1]), abs=1e-4)


@pytest.mark.parametrize("share", [0.01, 0.3, 0.9])
@pytest.mark.parametrize("values", [normal(0), np.arange(500) % 2, np.arange(500) % 7])
def test_a_code_for_missing_does_not_squeeze_the_other_values(share, values):
    coded = np.where(np.arange(500) < 500 * share, -9999, values)
    standardizer = fed(coded)
    assert scaled(standardizer, values).std() == pytest.approx(1, abs=0.2)
    assert -20 < scaled(standardizer, [-9999]) < -10


def test_a_rare_flag_is_no_outlier_and_survives_one():
    flags = np.arange(500) < 2
    for batches in ([flags], [flags, [9999, *[0] * 499]], [[9999, *[0] * 499], flags]):
        assert scaled(fed(*batches), [0, 1]) == pytest.approx([0, 6], abs=0.05)


def test_rare_large_values_can_be_told_apart():
    rain = np.where(np.arange(500) < 10, np.linspace(1, 500, 500), normal(0) / 1000)
    assert np.diff(scaled(fed(rain), [0, 0.001, 1, 3, 10])).min() > 0.8


@pytest.mark.parametrize(
    ("dtype", "offset"), [("float64", 1.7e9), ("float64", 1e15), ("int64", 1e15), ("int32", 1.7e9)]
)
def test_values_that_float32_cannot_tell_apart_are_centred_first(dtype, offset):
    seconds = np.arange(60)
    standardizer = fed(offset + seconds, offset + seconds, dtype=dtype)
    wanted = (seconds - seconds.mean()) / seconds.std()
    assert scaled(standardizer, offset + seconds, dtype) == pytest.approx(wanted, abs=1e-3)


def test_rounding_is_not_magnified():
    assert not fed([1000, np.nextafter(1000, 0)], dtype="float64").gain


@pytest.mark.parametrize(
    ("factor", "offset", "batches"), [(1e-3, 0, 1), (1e6, 0, 1), (1, 1e6, 1), (1 / 30, 0, 10)]
)
def test_a_change_of_units_is_followed(factor, offset, batches):
    standardizer = fed(*[normal(0)] * 40, *[normal(1) * factor + offset] * batches)
    seen = scaled(standardizer, normal(2) * factor + offset)
    assert seen.std() > (0.8 if batches == 1 else 0.07) and abs(seen).max() < 5


def test_the_narrow_start_of_an_episode_is_no_change_of_units():
    standardizer = fed(*[np.arange(1000)] * 40, np.arange(30), np.arange(200))
    assert scaled(standardizer, [0, 400, 1000]) == pytest.approx([-1.7, 0, 2.6], abs=0.2)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_wild_pixel_neither_silences_nor_swamps_an_image(dtype):
    plan = plan_for("Film", {"shapes": [(12, 9, 3)], "dtype": dtype}, **SCALED)
    encoder = build_encoder(plan.spec.leaves[0], plan.agent.network.encoders[0], plan.spec)
    offset = 1e12 if dtype == "float64" else 0
    images = torch.from_numpy(normal(0, (50, 12, 9, 3)).astype(dtype) + offset)
    twin = copy.deepcopy(encoder)
    twin.observe(images - offset)
    plain = twin(images - offset)
    images[0, 4, 4] = 1e30
    encoder.observe(images)
    features = encoder(images)
    assert torch.allclose(features[1:], plain[1:], atol=0.01) and features[0].max() < 30
