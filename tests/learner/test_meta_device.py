"""Every algorithm on torch's meta device, which takes a GPU's branches and holds no values.

So whatever would make the host wait for a GPU raises here, and a tensor left on the host shows.
"""

import collections
import contextlib
import functools
import itertools
import re
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import torch
import torchgen
from support.rig import plan_of
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from qtroupe.agents import devices, optimizers, tensors
from qtroupe.agents.devices import Backend, Delivery
from qtroupe.agents.policy.runner import PolicyRunner, decide
from qtroupe.configs.loading import load_config
from qtroupe.envs.opening import open_envs
from qtroupe.launch.preflight.trial import collect_batch, collect_rollouts
from qtroupe.learner import updater
from qtroupe.learner.rollouts import RolloutTrainer
from qtroupe.learner.trainer import Trainer

META = torch.device("meta")
EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = (
    "agent.network.hidden=[8] agent.network.lstm=8 agent.sequence_length=2 agent.burn_in=1 "
    "agent.stride=2 agent.n_step=1 replay.block_length=4 actors.envs=2 learner.lr_decay_updates=9"
)
POLE = "env.id=CartPole-v1"
FILM = "env.id=known_envs:Film-v0 env.kwargs.shapes=[[21,19,3]] env.frame_stack=2"
TEAM = "env.library=pettingzoo env.id=known_games:SpellInTurn"
HUNT = "env.library=pettingzoo env.id=secret_games:Hunt env.sides=auto actors.envs=3"
SETTINGS = {
    "apex": f"{POLE} agent.value_rescaling=true learner.optimizer=adamw",
    "masks": "env.id=Taxi-v4 agent.munchausen=0.9",
    "tree": "env.id=action_envs:Checking-v0 env.kwargs.space=tree env.kwargs.mask=info",
    "lstm": f"{POLE} algorithm=r2d2 agent.trace=0.5",
    **{
        core: f"{POLE} algorithm=r2d2 agent.network.core={core}"
        for core in ("gru", "linear", "attention", "hybrid")
    },
    "images": f"{FILM} agent.network.subtract_background=true",
    "egocentric": f"{FILM} agent.network.egocentric=true",
    "novelty": f"{POLE} algorithm=novelty",
    "novelty of images": f"{FILM} algorithm=novelty",
    "histograms": f"{POLE} algorithm=test_metrics:Watched",
    "dpg": "env.id=Pendulum-v1 algorithm=dpg algorithm.kwargs.target_noise=0.2",
    "rdpg": "env.id=Pendulum-v1 algorithm=rdpg",
    "independent": f"{TEAM} team.method=independent",
    "vdn": f"{TEAM} env.kwargs.shared=true team.method=vdn algorithm=r2d2",
    "ppo": "env.id=action_envs:Checking-v0 env.kwargs.mask=info algorithm=ppo",
    "recurrent_ppo": f"{TEAM} algorithm=recurrent_ppo learner.batch_size=6",
    "impala": f"{FILM} algorithm=impala learner.batch_size=2",
    "mmd": "env.library=openspiel env.id=tic_tac_toe algorithm=mmd learner.batch_size=2",
    "mmd for each side": f"{HUNT} algorithm=mmd learner.batch_size=6",
    "r2d2 for each side": f"{HUNT} algorithm=r2d2",
    "dpg for each side": f"{HUNT} algorithm=dpg env.kwargs.continuous=true",
}
SOURCES = {name: ({"env.id": "-"}, settings) for name, settings in SETTINGS.items()}
SOURCES |= {path.stem: (path, "") for path in sorted(EXAMPLES.glob("algorithms/*.yaml"))}
SOURCES |= {"own_parts": (EXAMPLES / "own_parts.yaml", ""), "hanabi": ("hanabi-small", "")}
QUICK = "apex", "masks", "lstm", "images", "novelty", "dpg", "vdn", "ppo", "mmd", "own_parts"
LONG = "gru", "linear", "attention", "novelty of images", "dpg for each side"
TIERS = dict.fromkeys(QUICK, ()) | dict.fromkeys(LONG, pytest.mark.long)
COPIES = ("_to_copy", "copy_")
Record = collections.namedtuple("Record", "operators with_host wide")


class OnDevice(TorchDispatchMode):
    """Notes the operators that run on the device, and those that also get a host's array."""

    def __init__(self):
        super().__init__()
        self.records = [Record(set(), set(), set())]

    def begin(self):
        self.records.append(Record(set(), set(), set()))
        return self.records[-1]

    def whole(self):
        return Record(*(set().union(*sets) for sets in zip(*self.records, strict=True)))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, record = operator(*args, **(kwargs or {})), self.records[-1]
        found = [one for one in tree_leaves((args, kwargs, result)) if torch.is_tensor(one)]
        if any(one.is_meta for one in found):
            record.operators.add(name := operator.__name__.removesuffix(".default"))
            if any(one.is_cpu and one.dim() and one.numel() for one in found):
                record.with_host.add(name)
            if any(one.is_meta and one.dtype == torch.float64 for one in found):
                record.wide.add(name)
        return result


class Watched:
    """A trainer that hands its `watch` a new record for each update's own work: the `newest`."""

    def gradient_step(self, *arguments):
        self.newest = self.watch.begin()
        outputs = super().gradient_step(*arguments)
        self.watch.begin()
        return outputs


class MetaTrainer(Watched, Trainer):
    def update_twice(self, batch):
        staged = self.stage(batch)
        for _ in range(2):  # the first may copy tables to the device
            assert self.start(staged).delivery.tensors["loss"].is_meta
            self.algorithm.updates = 3  # one calibration has shown all that any does


class MetaRolloutTrainer(Watched, RolloutTrainer):
    def update_twice(self, batch):
        list(itertools.islice(self.train(batch), 3))  # it yields before each
        assert self.updates == 2

    def _finish(self, delivery, number):
        assert delivery.tensors["loss"].is_meta  # so it has no value to read


@functools.cache
def operators_without_mps():
    """From the table of kernels that torch was built from."""
    text = (
        Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    ).read_text()
    entries = {one.partition("(")[0]: one for one in text.split("\n- func: ")[1:]}

    def has_kernel(entry):
        own = re.findall(r"^ {4}([A-Z][\w, ]*):", entry, re.MULTILINE)
        if re.search(r"\bMPS\b|Composite", " ".join(own)):
            return True
        if delegate := re.search(r"structured_delegate: (\S+)", entry):
            return has_kernel(entries[delegate[1]])
        return not own

    return {name for name, entry in entries.items() if not has_kernel(entry)}


def test_the_table_of_kernels_tells_what_apples_gpu_lacks():
    assert "take" in operators_without_mps() and "add.Tensor" not in operators_without_mps()


@pytest.fixture
def examples(monkeypatch):
    """Makes them importable. Their corridor has the id of a test's, so it is forgotten again."""
    for folder in (EXAMPLES, EXAMPLES / "algorithms"):
        monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(gym.registry, "Corridor-v0")
    new = {"corridor", "own_parts"} - sys.modules.keys()
    yield
    for name in new:
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "kind", [pytest.param(one, marks=TIERS.get(one, pytest.mark.slow)) for one in SOURCES]
)
def test_an_algorithm_calibrates_updates_and_acts_without_the_host(examples, monkeypatch, kind):
    source, settings = SOURCES[kind]
    plan = plan_of(load_config(source, [*SMALL.split(), *settings.split()]))
    with contextlib.closing(open_envs(plan.config.env, plan.spec, 2)) as envs:
        acting = PolicyRunner(plan.agent), plan.facts.algorithm, envs
        if plan.has_rollouts:
            learner, columns = MetaRolloutTrainer, (batch := collect_rollouts(*acting, 5))
        else:
            learner, columns = MetaTrainer, (batch := collect_batch(*acting, 60)[0]).rows
    monkeypatch.setattr(updater, "choose_device", lambda *_: META)
    monkeypatch.setattr(Backend, "download", lambda _, outputs: Delivery(outputs))
    monkeypatch.setattr(torch, "_fused_adam_", lambda *_, **__: None)  # it has no meta kernel

    for apple in (False, True):
        for module in (devices, tensors):
            monkeypatch.setattr(module, "has_float64", lambda _, apple=apple: not apple)
        monkeypatch.setattr(optimizers, "_kernel_is_right", lambda _, apple=apple: not apple)
        trainer, runner = learner(plan.agent), PolicyRunner(plan.agent, META)
        with OnDevice() as trainer.watch:
            trainer.update_twice(batch)
            rows = {name: one[:1] for name, one in columns.items()}
            rows, shape = tensors.to_tensors(rows, META), runner.state_shape
            leading = next(iter(rows.values())).shape[1:3]
            state = shape and torch.zeros(*leading, *shape, device=META)
            with torch.no_grad():
                decide(runner.algorithm, runner.network(rows, state)[0], rows)
        whole = trainer.watch.whole()
        assert trainer.newest.operators and not trainer.newest.with_host
        assert whole.with_host <= set(COPIES)
        if apple:
            assert not whole.wide and not whole.operators & operators_without_mps()
            assert not any("adaptive" in one for one in whole.operators)  # only for even sides
