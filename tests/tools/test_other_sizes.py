"""Commands that play a policy with sets, or start from it, on an instance of another size."""

import pytest
from market import STEPS, Market, dearest
from support.markets import market_config, market_policy, play
from support.policies import save
from support.rig import plan_of

from qtroupe.agents.policy.policy import load_policy
from qtroupe.core.errors import ConfigError
from qtroupe.launch import train
from qtroupe.launch.preflight.origin import Origin
from qtroupe.tools.evaluation import PlayRequest, evaluate_run
from qtroupe.tools.video import record_video
from qtroupe.tracking.warm_start import load_new_config


def saved(folder, algorithm="r2d2", **kwargs):
    policy, plan = market_policy(algorithm, **kwargs)
    save(file := folder / "policy.safetensors", plan, policy.runner.export())
    return policy, file


def earned(env, action):
    return 1.0 if action >= env.room else float(env.table[action, 0])


def return_of(policy, seed, **kwargs):
    return sum(earned(env, one.action) for env, *_, one in play(policy, seed, **kwargs))


def best_return(seed, room):
    env = Market(room)
    observation, total = env.reset(seed=seed)[0], 0
    for _ in range(STEPS):
        observation, reward, *_ = env.step(dearest(observation))
        total += reward
    return total


def request(file, kwargs, episodes=3, **options):
    source = {"env": {"id": "market:Market", "kwargs": kwargs}}  # with no `env.sets`
    return PlayRequest(file, episodes, source=source, **options)


@pytest.mark.parametrize(
    ("trained", "other"),
    [
        ({"form": "flagged", "further": 2, "mask": "observation"}, {"room": 11}),
        ({"form": "dicts", "further": 1, "rivals": 3}, {"room": 1}),
        ({"mask": "info"}, {"room": 8, "form": "tuple"}),
    ],
)
def test_a_file_is_scored_at_another_size_as_its_policy_plays(trained, other, tmp_path):
    policy, file = saved(tmp_path, **trained)
    report = evaluate_run(request(file, trained | other))
    wanted = [return_of(policy, seed, **trained | other) for seed in range(3)]
    assert report["returns"] == pytest.approx(wanted)
    # The market refuses an illegal move.
    assert evaluate_run(request(file, trained | other, epsilon=1))["lengths"] == [STEPS] * 3


@pytest.mark.parametrize("form", ["table", "stacked"])
def test_a_rule_and_a_film_have_the_other_size(form, tmp_path):
    policy, file = saved(tmp_path, "apex", form=form)
    kwargs = {"form": form, "room": 9}
    report = evaluate_run(request(file, kwargs), "market:dearest")
    assert report["baseline"]["returns"] == pytest.approx([best_return(n, 9) for n in range(3)])
    film = record_video(request(file, kwargs, 1), tmp_path / "film.gif", None)
    assert film["returns"] == pytest.approx([return_of(policy, 0, **kwargs)])


def test_another_number_of_further_actions_is_refused(tmp_path):
    _, file = saved(tmp_path, further=1)
    with pytest.raises(ConfigError, match="10 actions do not fit 8 rows and 1 further actions"):
        evaluate_run(request(file, {"room": 8, "further": 2}))


@pytest.mark.parametrize(
    ("trained", "other"),
    [
        ({"form": "flagged", "further": 2, "mask": "observation"}, {"room": 2}),
        ({"form": "table"}, {"room": 40, "form": "stacked"}),
        ({"form": "tuple"}, {"room": 40, "form": "table"}),
    ],
)
def test_a_warm_start_takes_the_sets_and_their_layers_from_its_policy(trained, other, tmp_path):
    policy, file = saved(tmp_path, **trained)
    source = {"env": {"id": "market:Market", "kwargs": trained | other}, "start.weights": file}
    plan = plan_of(load_new_config(source))
    assert plan.spec.actions == other["room"] + trained.get("further", 0) and plan.spec.picked
    assert Origin(plan).archives["weights"].arrays.keys() == policy.runner.export().keys()


@pytest.mark.slow
def test_a_run_is_scored_on_a_larger_market_and_starts_a_run_on_a_smaller_one(tmp_path):
    short = {"actors.envs": 8, "replay.warmup": 100, "evaluation.episodes": 4}
    larger = {"stop.env_steps": 3000, "evaluation.env.kwargs.room": 20, "agent.gamma": 0.1}
    train(market_config() | short, larger, run_dir=tmp_path / "a", inline=True, quiet=True)
    report = evaluate_run(PlayRequest(tmp_path / "a", 20, overrides=["env.kwargs.room=50"]))
    best = sum(best_return(seed, 50) for seed in range(20)) / 20
    assert 0.95 * best < report["mean_return"] <= best + 1e-4  # chance earns 0.6 of it

    source = short | {"env": {"id": "market:Market", "kwargs": {"room": 3, "form": "tuple"}}}
    source |= {"start.weights": tmp_path / "a", "stop.env_steps": 200}
    train(source, run_dir=tmp_path / "b", inline=True, quiet=True)
    policy = load_policy(tmp_path / "b")
    returns = [return_of(policy, seed, room=3, form="tuple") for seed in range(20)]
    assert sum(returns) > 0.95 * sum(best_return(seed, 3) for seed in range(20))
