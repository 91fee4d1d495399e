"""Each of the learner's fast paths, against the plain one."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from known_envs import SPACES
from support.frozen import FILM, Frozen, algorithms, filmed, reconfigured
from support.rig import plan_for, weights_of

from qtroupe.agents.devices import Backend
from qtroupe.agents.networks import encoders
from qtroupe.agents.networks.encoders import build_encoder
from qtroupe.agents.tensors import export_weights, moved, span, to_tensors
from qtroupe.core.errors import RunError
from qtroupe.learner.learner import Learner
from qtroupe.learner.sampling import Prefetcher
from qtroupe.learner.trainer import Trainer
from qtroupe.protocol.clients import ReplaySampler
from qtroupe.protocol.messages import Sample

CPU = torch.device("cpu")


def twin(frozen, **changes):
    return Trainer(reconfigured(frozen.plan.agent, **changes))


def flat(trainer):
    return np.concatenate([value.ravel() for value in weights_of(trainer).values()])


@pytest.mark.parametrize("stack", [1, 3])
@pytest.mark.parametrize("shape", [(12, 9), (12, 9, 3), (2, 12, 9), (2, 12, 9, 3)])
@pytest.mark.parametrize("background", [False, True])
def test_the_image_encoder_equals_plain_convolutions(monkeypatch, shape, stack, background):
    monkeypatch.setattr(encoders, "SLICE_VALUES", 250 * stack)
    network = {"conv": [[5, 3, 2], [4, 2, 1]], "subtract_background": background}
    plan = plan_for("Film", {"shapes": [shape]}, env__frame_stack=stack, agent__network=network)
    leaf = plan.spec.leaves[0]
    encoder = build_encoder(leaf, plan.agent.network.encoders[0], plan.spec)
    frames = np.random.default_rng(0).integers(256, size=(7, *leaf.seen_shape), dtype=np.uint8)
    axis = frames.shape.index(12)
    images = np.moveaxis(frames, (axis, axis + 1), (-2, -1)).reshape(7, -1, 12, 9).astype("f")
    if background:
        encoder.survey(torch.from_numpy(frames), lambda one: one[None])
        images -= np.median(images, 0)
    plain = encoder.layers(torch.from_numpy(images / 255)).flatten(1)
    for given in (torch.from_numpy(frames), encoder.arrange(torch.from_numpy(frames))):
        ours = encoder(given)
        assert (given.numpy() == frames).all() and torch.allclose(ours, plain, atol=1e-5)
    gradients = [
        torch.autograd.grad(y.square().sum(), [*encoder.parameters()]) for y in (ours, plain)
    ]
    assert all(torch.allclose(a, b, atol=1e-4) for a, b in zip(*gradients, strict=True))


def test_float_images_are_not_changed_by_subtracting_their_background(transport):
    options = {"agent__network__subtract_background": True}
    frozen = Frozen(transport, "Film", FILM | {"dtype": "float32"}, **options)
    rows = copy.deepcopy(frozen.batch.rows)
    frozen.trainer.update(frozen.batch)
    assert all((rows[name] == frozen.batch.rows[name]).all() for name in rows)


def test_the_background_is_found_once_and_goes_with_the_weights(transport):
    frozen = filmed(transport, agent__network__subtract_background=True)
    frozen.trainer.update(frozen.batch)
    name, image = "encoders.0.background", "observation['image0']"
    found = weights_of(frozen.trainer)[name]
    now, following = frozen.batch.rows[image][:, :, 0]
    seen = np.concatenate([now, following[frozen.batch.after == 1]])  # with the final frames
    seen = seen[:, -1:].repeat(3, 1)  # the newest, since the others may be padding
    wanted = np.quantile(seen, 0.5, 0, method="lower").transpose(1, 2, 0, 3).reshape(12, 9, 9)
    assert (found == wanted).all() and (
        export_weights(frozen.trainer.algorithm.target.network)[name] == found
    ).all()
    restored = twin(frozen)
    restored.import_state(frozen.trainer.export_state())
    restored.update(
        dataclasses.replace(
            frozen.batch, rows=frozen.batch.rows | {image: frozen.batch.rows[image] // 2}
        )
    )
    assert (weights_of(restored)[name] == found).all()


@algorithms
def test_bfloat16_follows_float32_and_keeps_values_in_float32(transport, algorithm):
    frozen = filmed(transport, algorithm=algorithm, learner__adam_eps=1.0, learner__lr=0.1)
    plain, mixed = frozen.trainer, twin(frozen, precision="bfloat16")
    start, seen = flat(plain), {}
    for name in ("torso.0", "head"):
        mixed.algorithm.network.get_submodule(name).register_forward_hook(
            lambda _, inputs, output, name=name: seen.update({name: output.dtype})
        )
    assert mixed.update(frozen.batch) == pytest.approx(plain.update(frozen.batch), abs=0.01)
    assert seen == {"torso.0": torch.bfloat16, "head": torch.float32}
    ours, wanted = flat(mixed) - start, flat(plain) - start
    assert 0 < np.linalg.norm(ours - wanted) < 0.05 * np.linalg.norm(wanted)


def test_overlapping_stacks_move_as_single_frames(transport):
    frozen = filmed(transport, algorithm="r2d2")
    for tensor in to_tensors(frozen.batch.rows, CPU).values():
        assert torch.equal(moved(tensor, torch.clone), tensor)
    stacks = torch.from_numpy(frozen.batch.rows["observation['image0']"])
    time, items = stacks.shape[:2]
    assert span(stacks).numel() == (time + 2) * items * 12 * 9 * 3


class SlowDevice(Backend):
    """Is never done until the host waits for it."""

    query = staticmethod(lambda: False)
    synchronize = staticmethod(lambda: None)

    def download(self, outputs):
        return super().download(outputs)._replace(event=self)


@pytest.mark.parametrize(("threads", "backend"), [(1, Backend), (3, SlowDevice)])
def test_prefetched_and_overlapped_updates_equal_plain_ones(transport, threads, backend):
    frozen = filmed(transport, algorithm="r2d2")
    sampler = ReplaySampler(transport, frozen.rig.address, Sample(batches=2, batch_size=5))
    drawn, returned, draw = [], [], sampler.next
    sampler.next = lambda timeout: (batch := draw(timeout)) and (drawn.append(batch) or batch)
    sampler.reprioritize = lambda batch, values: returned.append((batch.keys, values))
    ours = twin(frozen)
    ours._backend = backend(CPU)
    batches = Prefetcher(sampler, frozen.plan.layout, ours.stage, threads)
    learner = Learner(ours, batches, None)
    while ours.updates < 9:
        learner.step(0)
    batches.close()
    assert len(returned) == (9 if backend is Backend else 7)
    for batch, (keys, values) in zip(drawn, returned, strict=False):
        alone = type(batches._unpackers[0])(frozen.plan.layout).unpack(batch)
        assert (keys == batch.keys).all() and (values == frozen.trainer.update(alone)).all()


def test_a_bad_update_is_skipped_before_the_host_hears_of_it(transport):
    frozen = Frozen(transport, agent__loss="squared")
    ours, plain = twin(frozen), frozen.trainer
    records = frozen.batch.records | {"return": frozen.batch.records["return"] * 1e30}
    bad = ours.start(ours.stage(dataclasses.replace(frozen.batch, records=records)))
    assert (ours.update(frozen.batch) == plain.update(frozen.batch)).all()
    assert (flat(ours) == flat(plain)).all()
    with pytest.raises(RunError, match="not finite at update 1"):
        ours.finish(bad)


# Worked out from the layers' widths, without building a network.
PARAMETERS = {
    "binary": {"apex": 18_436, "r2d2": 68_868},
    "board": {"apex": 149_332, "r2d2": 199_764},
    "depth": {"apex": 18_180, "r2d2": 68_612},
    "discrete": {"apex": 18_180, "r2d2": 68_612},
    "film": {"apex": 92_276, "r2d2": 142_708},
    "gray": {"apex": 161_188, "r2d2": 211_620},
    "multi": {"apex": 19_460, "r2d2": 69_892},
    "pixels": {"apex": 109_988, "r2d2": 160_420},
    "scalar": {"apex": 17_796, "r2d2": 68_228},
    "tree": {"apex": 69_940, "r2d2": 120_372},
    "vast": {"apex": 3_221_764, "r2d2": 3_272_196},
    "vector": {"apex": 18_308, "r2d2": 68_740},
}


@algorithms
@pytest.mark.parametrize("space", sorted(SPACES.keys() - {"sequence"}))
def test_parameters_are_counted(algorithm, space):
    facts = plan_for("Noise", {"space": space}, algorithm=algorithm).facts.algorithm
    assert facts.acting_parameters == facts.trained_parameters == PARAMETERS[space][algorithm]


needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@needs_cuda
@algorithms
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 5e-3), ("bfloat16", 5e-2)])
def test_cuda_updates_equal_the_cpus(transport, algorithm, graphs, dtype, tolerance):
    frozen = filmed(transport, algorithm=algorithm, learner__target_every=2, learner__adam_eps=1e-2)
    cuda = twin(
        frozen,
        device="cuda",
        cuda_graphs=graphs,
        precision=dtype,
        batch_size=len(frozen.batch.keys),
    )
    for update in range(8):
        weights = frozen.batch.weights / (1 + update)  # so that a stale input would show
        batch = dataclasses.replace(frozen.batch, weights=weights)
        assert cuda.update(batch) == pytest.approx(frozen.trainer.update(batch), abs=tolerance)
    assert cuda.graph.replays == 5 if graphs else cuda.graph is None
    assert cuda.loss_sum == pytest.approx(frozen.trainer.loss_sum, rel=tolerance)


@needs_cuda
@algorithms
def test_cuda_updates_start_without_waiting_for_the_gpu(transport, algorithm):
    frozen = filmed(transport, algorithm=algorithm)
    cuda = twin(frozen, device="cuda", batch_size=len(frozen.batch.keys))
    for _ in range(5):
        cuda.update(frozen.batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        started = [cuda.start(cuda.stage(frozen.batch)) for _ in range(3)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(np.isfinite(cuda.finish(one)).all() for one in started)
