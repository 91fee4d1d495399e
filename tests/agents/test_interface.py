"""What an algorithm's author meets: options, defaults, metrics, and errors that name a mistake."""

import dataclasses
import json
import re
import sys
from pathlib import Path

import gymnasium as gym
import jsonschema
import numpy as np
import pytest
import torch
from known_algorithms import Tagged
from pydantic import Field
from support.commands import free_address
from support.frozen import EPISODES, Frozen
from support.rig import plan_for, plan_of
from support.small_runs import TEN_STEPS
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from qtroupe.actors import EpisodeCollector, EpsilonGreedy, InferenceClient, InferenceServer
from qtroupe.agents import (
    R2D2,
    Acted,
    Algorithm,
    ApeX,
    Loss,
    Network,
    at_action,
    greedy,
    load_policy,
    mask_logits,
)
from qtroupe.agents.loading import complete_config
from qtroupe.agents.policy.file import write_policy
from qtroupe.configs.fields import validate_options
from qtroupe.configs.import_paths import ImportPath
from qtroupe.configs.loading import dump_config, load_config, parse_config
from qtroupe.configs.yaml_text import parse_yaml
from qtroupe.core.experience import Version, Weights
from qtroupe.launch import ConfigError, train
from qtroupe.learner.trainer import Trainer
from qtroupe.tools.check import check
from qtroupe.tools.evaluation import PlayRequest, evaluate_run
from qtroupe.tools.report.page import write_report
from qtroupe.tools.scaffold import SCHEMA, write_config

CORRIDOR = {"env.id": "known_envs:Corridor-v0", "stop.env_steps": 2000}
BRIEF_SCORES = {"evaluation.episodes": 2, "evaluation.time_limit": 20}
pytestmark = pytest.mark.xdist_group("interface")


class Cloning(Algorithm):
    """The least that an algorithm needs. It imitates its own actions by their returns."""

    class Options(Algorithm.Options):
        width: int = Field(3, ge=1)
        """Only an option."""
        pair: tuple[float, float] = (0.0, 1.0)

    config_keys = ()
    defaults = {"learner": {"batch_size": 16}, "agent.network.hidden": [8]}

    def make_network(self):
        return Network(self.network_spec, lambda features: nn.Linear(features, self.spec.actions))

    def explore(self, outputs, context):
        noise = context.rng.gumbel(size=outputs["output"].shape)
        return Acted(greedy(outputs["output"] + noise, context.mask))

    def decide(self, outputs, mask):
        return {"action": greedy(outputs["output"], mask)}

    def loss(self, batch):
        logits = mask_logits(batch.current(self.network)["output"], batch.mask)
        losses = -at_action(logits.log_softmax(-1), batch.action) * batch.returns
        metrics = {"width": self.options.width, "bad": torch.tensor(np.nan)}
        metrics |= {"every_other": 7.0} if self.updates % 2 else {}
        return Loss(batch.mean(losses), metrics=metrics)


def variant(base, **members):
    """A subclass that can be imported by name."""
    name = f"Variant{sum(name.startswith('Variant') for name in globals())}"
    globals()[name] = type(name, (base,), {"__module__": __name__} | members)
    return globals()[name]


def loss_of(make):
    def loss(self, batch):
        return make(batch, batch.current(self.network)["output"].sum(-1))

    return variant(Cloning, loss=loss)


def acting(make):
    return variant(
        Cloning,
        explore=lambda self, outputs, context: make(greedy(outputs["output"], context.mask)),
    )


class Remembers(nn.Module):
    state_shape = (2,)


def with_a_half_buffer(self):
    ApeX.setup_learner(self)
    self.register_buffer("half_sized", torch.zeros(1, dtype=torch.bfloat16))


def with_a_loose_tensor(self):
    return {"alpha": torch.optim.SGD([torch.zeros(1, requires_grad=True)])}


HOOKS = {name: vars(Cloning)[name] for name in ("make_network", "explore", "decide", "loss")}
MISTAKES = [
    (variant(ApeX, make_optimizers=with_a_loose_tensor), "alpha has a tensor that no checkpoint"),
    (
        variant(ApeX, after_update=lambda self: self.target.follow(0.005)),
        "follow takes self.updates",
    ),
    (
        variant(Cloning, loss=lambda self, batch: self.network.in_units(1)),
        r"(?s)no `values`.*test_interface.py",
    ),
    (
        variant(
            Cloning, decide=lambda self, outputs, mask: {"action": outputs["output"].argmax(-1)}
        ),
        "decide chose an illegal action",
    ),
    (nn.Linear, "should be a subclass of qtroupe.agents.Algorithm"),
    (
        variant(Algorithm, **{k: v for k, v in HOOKS.items() if k != "decide"}),
        "lacks the method decide",
    ),
    (
        variant(ApeX, explor=HOOKS["explore"]),
        "defines explor, which is no hook. Did you mean explore",
    ),
    (variant(ApeX, after_updates=lambda self: None), "Did you mean after_update"),
    (variant(ApeX, make_optimisers=lambda self: {}), "Did you mean make_optimizers"),
    (variant(ApeX, item="sequences"), "defines item, .* Did you mean items"),
    (variant(ApeX, items="episodes"), "as its items, not 'episodes'"),
    (variant(ApeX, config_keys=("agent.los",)), "in its config_keys, .* Did you mean agent.loss"),
    (variant(ApeX, defaults_for=lambda spec: {}), "failed in defaults_for"),
    (variant(ApeX, Options=dict), r"class Options\(Algorithm.Options\)"),
    (variant(ApeX, defaults={"agent.gama": 1}), "in the defaults of .* Did you mean agent.gamma"),
    (variant(ApeX, defaults={"team.sad": True}), r"team.sad: only agent.\*, .* can have defaults"),
    (
        variant(ApeX, setup_learner=with_a_half_buffer),
        "a checkpoint holds tensors of NumPy's dtypes",
    ),
    (variant(Cloning, make_network=lambda self: None), "make_network should give a module"),
    (variant(Cloning, make_network=lambda self: Remembers()), 'needs items = "sequences"'),
    (
        variant(ApeX, make_head=lambda self, n: nn.Linear(n, 9)),
        r"output q, .* \[7, 1, 3\] .* not \[7, 1, 9\]",
    ),
    (variant(ApeX, td_loss=lambda self, q, t: (q - t).mean()), r"td_loss should give .* not \[\]"),
    (variant(ApeX, bootstrap_value=lambda self, q, t, mask: t), "bootstrap_value should give"),
    (
        variant(ApeX, first_errors=lambda self, steps, *_: steps.returns[0]),
        "first_errors should give",
    ),
    (
        variant(ApeX, value_estimate=lambda self, o, action, mask: action),
        "value_estimate should give",
    ),
    (variant(ApeX, make_optimizers=lambda self: [1]), "make_optimizers should give a dict"),
    (variant(ApeX, after_update=lambda self: 1 / 0), r"(?s)ZeroDivisionError.*test_interface.py"),
    (
        variant(Cloning, decide=lambda self, outputs, mask: outputs["output"]),
        'decide should give a dict with an "action"',
    ),
    (
        variant(
            Cloning,
            decide=lambda self, outputs, mask: {"action": outputs["output"].argmax(-1).numpy()},
        ),
        "decide should give tensors",
    ),
    (acting(lambda action: action), "explore should give an Acted"),
    (
        acting(lambda action: Acted(action[:, 0])),
        r"explore, as its action, .* \[7, 1\] .* not \[7\]",
    ),
    (acting(lambda action: Acted(action / 1)), "as a NumPy array of int64"),
    (acting(lambda action: Acted(action + 3)), "outside the action space"),
    (acting(lambda action: Acted(action * 0)), "explore chose an illegal action"),
    (
        acting(lambda action: Acted(action, {"p": action[:, 0]})),
        r'shape of extras\["p"\] should begin with \[7, 1\]',
    ),
    (acting(lambda action: Acted(action, {"p": action * np.inf})), r'extras\["p"\] is not finite'),
    (loss_of(lambda batch, x: batch.mean(x)), "loss should give a Loss"),
    (loss_of(lambda batch, x: Loss(x)), "as its total, should give a tensor of shape"),
    (loss_of(lambda batch, x: Loss(x.sum().detach())), "not be detached"),
    (
        loss_of(lambda batch, x: Loss(batch.mean(x[..., 0]))),
        r"batch.mean .* \[1, 11, 1\] .* not \[1, 11\]",
    ),
    (loss_of(lambda batch, x: Loss(x.sum(), errors=x[0])), r"as its errors, .* not \[11, 1\]"),
    (
        loss_of(lambda batch, x: Loss({"mian": x.sum()})),
        "mian, which is no optimiser. Did you mean main",
    ),
    (loss_of(lambda batch, x: Loss(x.sum(), metrics={"x": x})), "metric x should be a scalar"),
    (loss_of(lambda batch, x: Loss(x.sum(), metrics={"<b>": 1})), "a metric's name should be"),
    (loss_of(lambda batch, x: batch.replace(returns=x[0])), "batch.replace: returns should"),
    (loss_of(lambda batch, x: batch.replace(rows=batch.rows)), "batch.replace cannot change rows"),
]


@pytest.mark.parametrize(("algorithm", "reason"), MISTAKES, ids=[one[1][:40] for one in MISTAKES])
def test_check_names_a_mistake(algorithm, reason):
    with pytest.raises(ConfigError, match=reason):
        check(CORRIDOR, {"algorithm": algorithm})


class WithHelpers(ApeX):
    def losses(self, q, target):
        return (q - target).abs()

    def td_loss(self, q, target):
        return self.losses(q, target) + from_outside(self, q)

    def q_loss(self, q):
        return 0 * q


def from_outside(algorithm, q):
    return algorithm.q_loss(q)


def with_a_spare_layer(self):
    ApeX.setup_learner(self)
    self.spare = nn.Linear(1, 1)


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"algorithm": WithHelpers}, None),
        ({"algorithm": Cloning, "agent.gamma": 0.5, "learner.lr": 0.1}, None),
        # A class that does not say which keys it reads may read any.
        ({"algorithm": variant(Cloning), "actors.epsilon": 0.1, "agent.loss": "squared"}, None),
        (
            {"algorithm": variant(ApeX, config_keys=()), "agent.loss": "squared"},
            "ignores agent.loss.",
        ),
        (
            {"algorithm": Cloning, "actors.epsilon": 0.1, "learner.target_every": 3},
            "ignores actors.epsilon, learner.target_every.",
        ),
        (
            {"algorithm": Cloning, "agent.network.output_scale": 2},
            "ignores agent.network.output_scale.",
        ),
        ({"algorithm": Cloning, "team.method": "vdn"}, "ignores team.method."),
        ({"algorithm": variant(ApeX, after_update=lambda self: None)}, "target never moved"),
        (
            {
                "algorithm": variant(
                    ApeX,
                    after_update=lambda self: self.updates % 2 or self.target.follow(self.updates),
                )
            },
            None,
        ),
        (
            {
                "algorithm": variant(
                    ApeX,
                    setup_learner=with_a_spare_layer,
                    make_optimizers=lambda self: {
                        "q": self.optimizer_for(self.network.parameters()),
                        "spare": self.optimizer_for(self.spare.parameters()),
                    },
                )
            },
            "No gradient reached the optimiser spare",
        ),
        (
            {"algorithm": variant(ApeX, defaults={"agent.network.core": "gru"})},
            'or items = "sequences"',
        ),
        (
            {
                "algorithm": variant(
                    Cloning,
                    decide=lambda self, outputs, mask: {
                        "action": greedy(torch.rand(mask.shape), mask)
                    },
                )
            },
            "global generator",
        ),
        ({"agent.network.core": "gru"}, "apex ignores agent.network.core. Sequences and memory"),
        ({"agent.munchausen_temperature": 1}, "apex ignores agent.munchausen_temperature."),
        (
            {"algorithm": "r2d2", "agent.network": {"core": None, "lstm": 3}},
            "ignores agent.network.lstm.",
        ),
        (
            {"algorithm": variant(ApeX, select_action=lambda self: 0)},
            "select_action, which is no hook",
        ),
        (
            {
                "algorithm": variant(
                    ApeX,
                    setup_learner=with_a_spare_layer,
                    make_optimizers=lambda self: {
                        "q": self.optimizer_for(self.network.parameters())
                    },
                )
            },
            "No optimiser has spare.weight and 1 more",
        ),
    ],
)
def test_what_has_no_effect_is_reported_and_nothing_else(settings, warning):
    warnings = plan_of(load_config(CORRIDOR, settings)).facts.algorithm.warnings
    assert [warning in one for one in warnings] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("widht=2", "algorithm.kwargs.widht: unknown option .* Did you mean width"),
        ("width=0", r"algorithm.kwargs.width: should be greater than or equal to 1 \(got 0\)"),
        ("width=true", "algorithm.kwargs.width: should be a valid integer"),
        ("width=1.5", "algorithm.kwargs.width: should be a valid integer"),
        ("pair=[1, .inf]", "algorithm.kwargs.pair.1: should be a finite number"),
    ],
)
def test_options_are_validated_like_keys(override, reason):
    with pytest.raises(ConfigError, match=reason):
        complete_config(
            load_config(CORRIDOR | {"algorithm": Cloning}, f"algorithm.kwargs.{override}")
        )


def test_a_built_in_algorithm_has_no_options():
    with pytest.raises(ConfigError, match=r"algorithm.kwargs.width: .* It has none"):
        check("cartpole", "algorithm.kwargs.width=2")


def test_settings_beat_the_algorithms_defaults_which_beat_its_parents():
    tree = {"algorithm.kwargs.tag": 2e1, "algorithm": Tagged, "env.id": "x", "agent.n_step": 5}
    config = complete_config(load_config(tree))
    assert config.algorithm.kwargs == {"tag": 20} and config.agent.network.core.id == "gru"
    assert (config.agent.n_step, config.learner.batch_size, config.agent.stride) == (5, 32, 8)
    assert parse_config(dump_config(config)) == config


def test_defaults_may_follow_the_stop_rule_and_give_way_to_a_subclass_and_the_user():
    def defaults_for(spec, config):
        return {"learner": {"lr_decay_updates": config.stop.env_steps // spec.actions, "lr": 1}}

    parent = variant(ApeX, defaults_for=staticmethod(defaults_for))
    tree = CORRIDOR | {"algorithm": variant(parent, defaults={"learner.lr": 0.5})}
    learner = plan_of(load_config(tree, "stop.env_steps=300")).config.learner
    assert (learner.lr_decay_updates, learner.lr) == (100, 0.5)
    assert (
        plan_of(load_config(tree, "learner.lr_decay_updates=7")).config.learner.lr_decay_updates
        == 7
    )


@pytest.mark.parametrize(("name", "parent"), [("apex", ApeX), ("r2d2", R2D2)])
def test_a_subclass_that_changes_nothing_makes_the_same_run(tmp_path, name, parent):
    weights = []
    for folder, algorithm in (("ours", name), ("theirs", variant(parent))):
        settings = {
            "algorithm": algorithm,
            "replay.warmup": 200,
            "stop.env_steps": 700,
        } | BRIEF_SCORES
        train(CORRIDOR, settings, run_dir=tmp_path / folder, inline=True, quiet=True)
        weights.append(load_policy(tmp_path / folder / "last.safetensors", __name__).runner)
    ours, theirs = (one.export() for one in weights)
    assert weights[0].updates > 3 and all((ours[key] == theirs[key]).all() for key in ours)


def test_init_writes_the_options_with_their_meanings(tmp_path):
    path = tmp_path / "my.yaml"
    write_config(path, None, [f"algorithm={__name__}:Cloning", "algorithm.kwargs.pair=[1, 2]"])
    text = path.read_text()
    assert (
        "## Only an option.\n# algorithm.kwargs.width: 3\n" in text and "# batch_size: 16" in text
    )
    assert load_config(path).algorithm.kwargs == {"pair": [1, 2]}
    schema = jsonschema.Draft202012Validator(json.loads((tmp_path / SCHEMA).read_text()))
    assert schema.is_valid(parse_yaml(text, "")) and not schema.is_valid(
        {"algorithm.kwargs.width": 0}
    )


@pytest.fixture(scope="module")
def cloned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cloned")
    own = {"algorithm": {"id": Cloning, "kwargs": {"width": 5}}, "actors.epsilon": 0.3}
    train(CORRIDOR | {"env.max_episode_steps": 9}, own, run_dir=folder, inline=True, quiet=True)
    return folder


def test_metrics_reach_the_lines_tensorboard_and_the_report(cloned, tmp_path):
    rows = [json.loads(line) for line in (cloned / "metrics.jsonl").read_text().splitlines()]
    own = {(name, row[name]) for row in rows for name in row if name.startswith("algorithm/")}
    assert own == {("algorithm/width", 5), ("algorithm/every_other", 7)}
    scores = [row for row in rows if row["kind"] == "evaluation"]
    assert scores and all("first_q" not in row and "discounted_return" in row for row in scores)
    events = EventAccumulator(str(cloned / "tensorboard")).Reload()
    assert events.Scalars("progress/algorithm/width")[-1].value == 5
    write_report([cloned], tmp_path / "page.html", tmp_path / "all.csv", None)
    assert re.search(r"<h2>Losses.*</h2>.*every_other", (tmp_path / "page.html").read_text(), re.S)
    assert "algorithm/width" in (tmp_path / "all.csv").read_text()
    log = (cloned / "logs/coordinator-0.log").read_text()
    assert "Cloning ignores actors.epsilon." in log


def test_the_reference_has_every_metric_of_a_run(cloned):
    rows = [json.loads(line) for line in (cloned / "metrics.jsonl").read_text().splitlines()]
    names = {re.sub("algorithm/.*", "algorithm/NAME", name) for row in rows for name in row}
    page = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    assert len(names) > 20 and not [name for name in names if f"`{name}`" not in page]


def test_a_run_records_its_options(cloned):
    assert load_config(cloned / "config.yaml").algorithm.kwargs == {"width": 5, "pair": [0, 1]}


def test_every_way_of_playing_works_without_q_values(cloned, address):
    with pytest.raises(ConfigError, match=f"would run {__name__}:Cloning"):
        load_policy(cloned)
    policy = load_policy(cloned, allow=__name__)
    decision = policy.step(10, action_mask=[0, 1, 0])
    assert (decision.action, decision.q_values, decision.outputs) == (6, None, {})
    with InferenceServer(policy, address), InferenceClient(address) as client:
        answer = client.step([10, 11], action_mask=[[0, 1, 0], [1, 0, 0]])
    assert answer.action.tolist() == [6, 5] and answer.q_values is None
    envs = [gym.make("Corridor-v0", disable_env_checker=True) for _ in range(40)]
    with EpisodeCollector(envs, EpsilonGreedy(policy, 1), 9) as collector:
        episodes = collector.collect(0)
    assert set(episodes.action[0]) == {5, 6} and episodes.outputs == {}
    assert evaluate_run(PlayRequest(cloned, 40, 0, 1))["returns"] == episodes.returns.tolist()


def test_roles_by_hand_take_the_algorithms_defaults_and_the_coordinator_never_imports_it(commands):
    (commands.folder / "mine.py").write_text(
        "import os\nfrom known_algorithms import Tagged\n"
        "open('importers', 'a').write(f'{os.getpid()} ')\n"
        "print('an algorithm may print')\n"
        "class Mine(Tagged):\n    defaults = {'agent.gamma': 0.5}\n"
    )
    own = {"algorithm": "mine:Mine", "stop": {"env_steps": 400}}
    own |= {"cluster": {"coordinator": free_address()}, "actors.inference": "remote"}
    config = commands.config(TEN_STEPS | own)
    roles = ("coordinator", "replay", "actor", "learner", "inference", "evaluator")
    started = {role: commands.fork(role, config, "--run-dir", "run") for role in roles}
    assert [one.wait(120) for one in started.values()] == [0] * 6
    importers = set(map(int, (commands.folder / "importers").read_text().split()))
    assert [one.pid in importers for one in started.values()] == [False] * 3 + [True] * 3
    assert load_config(commands.run_dir / "config.yaml").agent.gamma == 0.5
    assert any("algorithm/mean_tag" in row for row in commands.metrics("progress"))


class Late(ApeX):
    def after_updates(self):
        pass


def test_train_names_a_mistake_before_it_makes_a_folder(commands):
    result = commands.invoke("train", "cartpole", f"algorithm={__name__}:Late")
    assert result.returncode == 2 and "Did you mean after_update?" in result.stderr
    assert not list(commands.folder.iterdir())


def test_an_algorithm_in_a_script_trains_inline(commands):
    script = """
from qtroupe.agents import ApeX, load_policy
from qtroupe.launch import train

class Mine(ApeX):
    class Options(ApeX.Options):
        power: float = 1.5

    def td_loss(self, q, target):
        return (q - target).abs() ** self.options.power

summary = train("cartpole", {"algorithm": Mine, "stop.env_steps": 2000}, inline=True, quiet=True)
print(summary.updates > 0, load_policy(summary.run_dir, "__main__").step([0] * 4).q_values.shape)
"""
    assert commands.script(script) == "True (2,)\n"


class Picky(ApeX):
    class Options(ApeX.Options):
        clip: float | None = 1.0
        size: int = 4
        needed: int
        """It has no default."""

    defaults = {"learner": {"batch_size": 48, "optimizer": "adamw"}, "replay.warmup": 100}


def picky(*overrides):
    settings = ["algorithm.kwargs.needed=1", f"algorithm={__name__}:Picky", *overrides]
    return complete_config(load_config({"env.id": "CartPole-v1"}, settings))


def test_options_hold_in_any_order_and_may_be_null():
    config = picky("algorithm.kwargs.clip=null", "algorithm.kwargs.size=null")
    options = validate_options(Picky.Options, config.algorithm.kwargs)
    assert (options.clip, options.size, options.needed) == (None, 4, 1)


def test_keys_are_held_against_the_algorithms_defaults_and_not_ours():
    assert picky("learner.count=3", "replay.capacity=500").learner.batch_size == 48
    with pytest.raises(ConfigError, match=r"learner.batch_size \(48\) should be a multiple"):
        picky("learner.count=32")


def test_an_argument_alone_never_swaps_a_default_part():
    with pytest.raises(
        ConfigError, match=r"learner.optimizer: has arguments, so set it to the name"
    ):
        picky("learner.optimizer.kwargs.weight_decay=0.1")


def test_init_lists_an_option_that_is_required(tmp_path):
    write_config(tmp_path / "my.yaml", None, f"algorithm={__name__}:Picky")
    text = (tmp_path / "my.yaml").read_text()
    assert "## It has no default.\n# algorithm.kwargs.needed: null" in text
    with pytest.raises(ConfigError, match=r"algorithm.kwargs.needed: this is required"):
        check(tmp_path / "my.yaml", {})


class MeanOfPresent(nn.Module):
    """It gives NaN for all zeros, which its environment never shows."""

    def __init__(self, example):
        super().__init__()

    def forward(self, observation):
        return (observation / observation.sum(1, keepdim=True)).float()


def always_present():
    space = gym.spaces.MultiBinary(3)
    return gym.wrappers.TransformObservation(
        gym.make("CartPole-v1"), lambda _: np.int8([1, 0, 1]), space
    )


@pytest.mark.parametrize("algorithm", ["apex", "r2d2", Cloning])
def test_an_encoder_need_not_make_sense_of_the_trials_observations(monkeypatch, algorithm):
    monkeypatch.setattr("qtroupe.tools.check._STEPS", 100)
    monkeypatch.setattr("qtroupe.tools.check.check_copies", lambda *_: None)
    tree = {
        "algorithm": algorithm,
        "env.id": always_present,
        "agent.network.encoder": MeanOfPresent,
    }
    assert np.isfinite(check(tree, {})["loss"])


@pytest.mark.parametrize("part", ["custom_encoder", "core"])
def test_a_bare_module_name_in_a_policy_file_is_not_imported(tmp_path, monkeypatch, part):
    (tmp_path / "marker.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    agent = plan_for("Forever", algorithm="r2d2").agent
    agent = dataclasses.replace(
        agent, network=agent.network.replace(**{part: ImportPath("marker")})
    )
    write_policy(tmp_path / "policy", agent, Weights(Version("", 0), 0, {}))
    with pytest.raises(ConfigError, match="marker"):
        load_policy(tmp_path / "policy")
    assert "marker" not in sys.modules


def test_only_the_acting_network_and_its_target_start_from_the_stored_state(transport):
    frozen = Frozen(transport, algorithm="r2d2", agent__burn_in=0, agent__stride=4)
    trainer, algorithm = frozen.trainer, frozen.trainer.algorithm
    batch, starts = trainer.view(trainer.stage(frozen.batch).delivery.tensors), []
    other = Network(algorithm.network_spec)
    for network, inner in [
        (algorithm.network,) * 2,
        (algorithm.target, algorithm.target.network),
        (other,) * 2,
    ]:
        inner.core.register_forward_pre_hook(lambda _, inputs: starts.append(inputs[1]))
        batch.current(network)
    stored = torch.tensor(frozen.batch.records["state"][:, 0])
    assert stored.any() and torch.equal(starts[0], stored) and torch.equal(starts[1], stored)
    assert not starts[2].any()


def test_a_metrics_mean_has_no_importance_weights(transport):
    frozen = Frozen(transport, algorithm="r2d2")
    halved = dataclasses.replace(frozen.batch, weights=frozen.batch.weights / 2)
    batch = frozen.trainer.view(frozen.trainer.stage(halved).delivery.tensors)
    threes = torch.where(batch.valid, 3.0, 99)
    assert batch.mean(threes).item() == pytest.approx(1.5)
    assert batch.mean(threes, weighted=False).item() == pytest.approx(3)


class Transposed(Cloning):
    def setup_learner(self):
        self.table = nn.Parameter(torch.zeros(2, 3).T)

    def loss(self, batch):
        return Loss(-self.table[0, 1])


def test_a_parameter_in_another_layout_gets_its_own_gradient_and_is_saved_in_c_order(transport):
    frozen = Frozen(transport)
    trainer = Trainer(plan_for("Spell", EPISODES, algorithm=Transposed).agent)
    trainer.update(frozen.batch)
    saved = trainer.export_state().arrays["modules/table"]
    assert saved.flags.c_contiguous and np.argwhere(saved).tolist() == [[0, 1]]
