"""What start-up predicts, and refuses."""

import dataclasses
import math

import pytest
from support.rig import Rig, plan_for

from qtroupe.configs.loading import load_config
from qtroupe.core.spec import MemoryHints
from qtroupe.launch import ConfigError, train
from qtroupe.launch.plan import make_plan
from qtroupe.launch.preflight import memory
from qtroupe.launch.preflight.preflight import preflight
from qtroupe.processes import machine
from qtroupe.replay.footprint import bytes_per_step


def cgroups(monkeypatch, folder, membership, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    (folder / "membership").write_text(membership)
    monkeypatch.setattr(machine, "_CGROUPS", folder)
    monkeypatch.setattr(machine, "_MEMBERSHIP", folder / "membership")


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/job/step\n", {"job/memory.max": 500, "job/step/memory.max": "max"}, 500),
        ("0::/\n", {"memory.max": "max"}, math.inf),
        ("5:cpu:/a\n4:memory:/docker/a\n", {"memory/memory.limit_in_bytes": 700}, 700),
    ],
)
def test_the_tightest_control_group_limit_counts(tmp_path, monkeypatch, membership, files, quota):
    cgroups(monkeypatch, tmp_path, membership, files)
    assert machine.quota("memory") == quota


def test_a_run_that_cannot_fit_its_container_is_refused_before_it_starts(tmp_path, monkeypatch):
    cgroups(monkeypatch, tmp_path, "0::/\n", {"memory.max": 2 * 2**30})
    env = {"id": "known_envs:Film-v0", "kwargs": {"shapes": [[50, 45]]}}
    config = {"env": env, "replay": {"capacity": 1e6}, "learner": {"batch_size": 8}}
    reason = r"replay 2\.\d GiB.*this container or job has 2\.0 GiB\. Lower replay\.capacity"
    with pytest.raises(ConfigError, match=reason):
        train(config, run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    for smaller in ("replay.max_bytes=100 MB", "stop.env_steps=5e4", "env.kwargs.noisy=false"):
        plan = preflight(load_config(config, smaller))
        sizes = memory.run_bytes(plan)
        memory.check_fits(plan, sizes)
        assert 2**29 < sum(sizes.values()) < 2 * 2**30


def test_a_network_that_cannot_fit_is_refused_before_it_takes_the_memory(tmp_path):
    peak = machine.peak_memory()
    with pytest.raises(ConfigError, match=r"for the learner, but .* Lower the network's size"):
        train("cartpole", {"agent.network.hidden": [65536] * 64}, run_dir=tmp_path / "run")
    assert machine.peak_memory() - peak < 2**30 and not (tmp_path / "run").exists()


def test_a_role_that_is_started_by_hand_checks_only_itself(monkeypatch):
    monkeypatch.setattr(memory, "usable_memory", lambda: (2**30, "this machine"))
    plan = plan_for("Spell", actors__count=100, replay__capacity=1e8)
    sizes = memory.process_bytes(plan)
    memory.check_fits(plan, {"actor": sizes["actor"]})
    with pytest.raises(ConfigError, match=r"Lower replay\.capacity"):
        memory.check_fits(plan, {"replay": sizes["replay"]})


def test_a_run_that_exists_is_warned_and_not_stranded(monkeypatch, caplog):
    monkeypatch.setattr(memory, "usable_memory", lambda: (2**20, "this machine"))
    plan = plan_for("Spell")
    memory.check_fits(plan, memory.run_bytes(plan), resuming=True)
    assert "but this machine has 1 MiB" in caplog.text


def test_a_max_bytes_that_cannot_hold_the_warm_up_is_refused():
    plan = plan_for("Spell", replay__max_bytes="1 MB", replay__warmup=50_000)
    with pytest.raises(ConfigError, match=r"holds some [\d,]+ steps\. The warm-up .* needs 50,000"):
        memory.check_fits(plan, memory.run_bytes(plan))


@pytest.mark.parametrize("length", [3, 50])
def test_short_episodes_are_predicted_too(transport, length):
    agent = {"sequence_length": 80, "stride": 80, "network": {"lstm": 512}}
    options = {"algorithm": "r2d2", "agent": agent, "replay": {"capacity": 6000, "ratio": None}}
    plan = preflight(plan_for("Spell", {"episodes": [(length, True)]}, **options).config)
    rig = Rig(plan, transport)
    rig.act(rig.actor(), 9000)
    predicted = 6000 * bytes_per_step(plan.config, plan.layout, plan.hints)
    assert 0.85 < predicted / rig.replay.table.bytes < 1.25


@pytest.mark.parametrize(("shape", "dtype"), [((224, 224, 3), "uint8"), ((3, 128, 128), "float32")])
def test_large_images_that_do_not_compress_run_on_the_defaults(shape, dtype):
    plan = plan_for("Film", {"shapes": [shape], "dtype": dtype})
    plan = make_plan(plan.config, dataclasses.replace(plan.facts, hints=MemoryHints(compression=1)))
    assert plan.prefetch * plan.batch_bytes < 2**28


def test_a_fault_in_the_sample_is_left_to_the_actors():
    config = plan_for("Faulty", {"fault": "raise", "at": 25}, algorithm="r2d2").config
    assert preflight(config).hints.episode_steps == 12


def test_sizes_just_below_a_gibibyte_have_no_exponent():
    sizes = [memory.format_bytes(size * 2**20) for size in (999, 999.6, 1010, 2048)]
    assert sizes == ["999 MiB", "1.0 GiB", "1.0 GiB", "2.0 GiB"]
