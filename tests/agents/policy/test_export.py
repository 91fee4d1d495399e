"""Policies as ONNX, and as films."""

import json

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import onnxruntime
import pytest
from support.onnx_files import RECURRENT, SPELL, check_onnx_episodes, exported
from support.rig import SCALED, plan_of
from support.small_runs import TINY

from qtroupe.agents.policy.export import named_leaves
from qtroupe.cli.main import app
from qtroupe.configs.loading import load_config
from qtroupe.core.leaves import Leaf
from qtroupe.envs.opening import open_envs
from qtroupe.launch import ConfigError, train
from qtroupe.tools.evaluation import PlayRequest
from qtroupe.tools.video import record_video

LSTMS = {"lstm": 8, "lstm_layers": 2}


@pytest.mark.parametrize(
    ("env", "kwargs", "settings"),
    [
        ("Spell", SPELL, RECURRENT | {"agent__reward_clip": 1, "agent__network": LSTMS}),
        ("Film", {"shapes": [(12, 12, 3), (8, 8)]}, RECURRENT | {"env__frame_stack": 2}),
        pytest.param(
            "Noise",
            {"space": "board"},
            {"agent__network__focus_channel": 1},
            marks=pytest.mark.long,
        ),
        ("Corridor", {}, SCALED | {"agent__value_rescaling": True}),
    ],
)
@pytest.mark.slow
def test_onnx_runtime_plays_whole_episodes_as_the_policy_does(tmp_path, env, kwargs, settings):
    check_onnx_episodes(tmp_path, env, kwargs, **settings)


def test_keys_that_spell_one_name_get_an_input_each():
    nested, dotted = Leaf(("arm", "x"), (2,), "float32"), Leaf(("arm.x",), (2,), "float32")
    inputs = named_leaves("observation", (nested, dotted))
    assert inputs == {"observation.arm.x": nested, "observation.arm.x_": dotted}


@pytest.mark.slow
def test_a_teams_onnx_graph_takes_a_batch_of_players(tmp_path):
    config = load_config("hanabi-small", {"team.sad": True, "agent.network.hidden": [16]})
    plan = plan_of(config)
    runner, session = exported(plan, tmp_path / "policy.onnx")
    rows = open_envs(config.env, plan.spec, 5).reset(0).observation
    names = {
        name: leaf.name for name, leaf in named_leaves("observation", plan.spec.leaves).items()
    }
    names["action_mask"] = "action_mask"
    actions, values = session.run(
        None, {name: np.concatenate(rows[own]) for name, own in names.items()}
    )
    q = runner.forward(rows, None, False).outputs["q"]
    assert values == pytest.approx(np.concatenate(q), abs=1e-3)
    assert (actions[1::2] == 11).all() and (actions[::2] < 11).all()


def test_a_run_is_filmed_and_exported_as_onnx(commands, capsys):
    train(
        TINY,
        {"env": {"id": "CartPole-v1", "max_episode_steps": 20}},
        run_dir=commands.run_dir,
        inline=True,
    )
    film = json.loads(commands.invoke("video", "run", "--episodes=2", "--json").stdout)
    reader = imageio_ffmpeg.read_frames(str(commands.run_dir / "video.mp4"))
    facts, *frames = reader
    assert (facts["size"], facts["fps"]) == ((600, 400), 50)
    assert len(frames) == film["frames"] == sum(film["returns"]) + 2
    first = gym.make("CartPole-v1", render_mode="rgb_array")
    first.reset(seed=0)
    shown = np.frombuffer(frames[0], np.uint8).astype(float)
    assert abs(shown - first.render().ravel()).mean() < 1.5 and frames[0] != frames[5]

    app(["export", str(commands.run_dir)], standalone_mode=False)  # where the exporter is imported
    assert "input observation: float32[batch, 4]" in capsys.readouterr().out
    session = onnxruntime.InferenceSession(commands.run_dir / "policy.onnx")
    assert session.run(["q_values"], {"observation": np.zeros((7, 4), np.float32)})[0].shape == (
        7,
        2,
    )


@pytest.mark.parametrize(
    ("env", "size"),
    [
        ({"id": "MinAtar/Breakout-v1"}, (320, 320)),
        pytest.param({"id": "ALE/Pong-v5"}, (336, 336), marks=pytest.mark.slow),
        pytest.param(
            {"id": "mpe/simple_spread-v4", "library": "pettingzoo"},
            (700, 700),
            marks=pytest.mark.slow,
        ),
        ({"id": "known_envs:Forever-v0"}, "render_mode"),
        ({"id": "tiny_hanabi", "library": "openspiel"}, "draws no pictures"),
    ],
)
def test_other_kinds_of_environment_are_filmed_or_refused(tmp_path, env, size):
    train(TINY, {"env": env, "stop.env_steps": 8}, run_dir=tmp_path, inline=True)
    asked, path = PlayRequest(tmp_path, 1, 0, 0), tmp_path / "it's a.gif"
    if isinstance(size, str):
        with pytest.raises(ConfigError, match=size):
            record_video(asked, path, None)
        assert not list(tmp_path.glob("*.gif"))
    else:
        assert record_video(asked, path, None)["frames"] == 6
        facts, first, *_ = imageio_ffmpeg.read_frames(str(path))
        assert facts["size"] == size and np.frombuffer(first, np.uint8).max() > 100
