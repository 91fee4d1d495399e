"""Sample Factory's APPO under our evaluation rule. Takes a job as JSON, and prints JSON.

All of its time goes into training, and it saves its weights now and then. Off the clock, the first
of those is found that passes on fixed seeds and then on fresh ones. Its time is when it was saved.
If none passes, the best is scored, and the time is that of the last.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from sample_factory.algo.runners.runner import AlgoObserver
from sample_factory.algo.utils.rl_utils import prepare_and_normalize_obs
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.model.actor_critic import create_actor_critic
from sample_factory.train import make_runner

JOB = json.loads(sys.argv[1])
EPISODES, CONFIRMATION_EPISODES = JOB.get("episodes", (32, 100))
UNSEEN_EPISODES = CONFIRMATION_EPISODES
MAX_STEPS = 10_000
LANDER = JOB["env"] == "LunarLander-v3"
# Its own example's, with a small network, and the two ways to use two cores.
SETTINGS = (
    "use_rnn=False recurrence=1 with_vtrace=False batch_size=512 device=cpu learning_rate=1e-3"
)
MODES = {
    "serial": "serial_mode=True async_rl=False num_workers=1 num_envs_per_worker=16 num_epochs=4",
    "processes": "num_workers=1 num_envs_per_worker=64 num_epochs=2",
}
# With RL Zoo's discount, λ and entropy weight for LunarLander.
MODES["far-sighted"] = (
    f"{MODES['serial']} gamma=0.999 gae_lambda=0.98 exploration_loss_coeff=0.01 rollout=128 "
    "num_batches_per_epoch=4"
)
QUIET = "with_wandb=False decorrelate_envs_on_one_worker=False set_workers_cpu_affinity=False"


def make_env(*_: object, **__: object) -> gym.Env:
    if LANDER:  # its Gymnasium is older, and has no v3
        return gym.make("LunarLander-v2")
    if not JOB["env"].startswith("MinAtar/"):
        return gym.make(JOB["env"])
    from minatar.gym import BaseEnv

    env = gym.wrappers.TimeLimit(BaseEnv(JOB["env"][8:-3].lower()), MAX_STEPS)
    size = int(np.prod(env.observation_space.shape))
    env = gym.wrappers.TransformObservation(env, lambda grid: grid.ravel().astype("f"))
    env.observation_space = gym.spaces.Box(0, 1, (size,), np.float32)
    return env


class Stopper(AlgoObserver):
    """Ends the training at the time limit, or well after a greedy policy would have passed."""

    def on_training_step(self, runner: Any, training_iteration_since_resume: int) -> None:
        returns = runner.policy_avg_stats.get("reward", [[]])[0]
        enough = JOB["goal"] * (1.1 if LANDER else 1 + 5 * JOB["epsilon"])
        passed = len(returns) and np.mean(returns) >= enough
        if passed or time.monotonic() - JOB["started"] > JOB["seconds"]:
            runner._stop_training()


def train(folder: str) -> Any:
    grid = JOB["env"].startswith("MinAtar/")
    settings = f"{SETTINGS} {MODES[JOB['model'].split()[-1]]} {QUIET} seed={JOB['seed']} env=task"
    settings += f" save_milestones_sec={2 if grid else 1} reward_scale={1 if grid else 0.1}"
    arguments = [f"--{one}" for one in settings.split()] + [f"--train_dir={folder}"]
    arguments += [
        f"--normalize_input={not grid}",
        "--encoder_mlp_layers",
        *["128" if grid else "64"] * 2,
    ]
    register_env("task", make_env)
    config, runner = make_runner(parse_full_cfg(parse_sf_args(arguments)[0], arguments))
    runner.register_observer(Stopper())
    if runner.init() or runner.run():
        raise SystemExit("Sample Factory failed")
    return config


@torch.no_grad()
def play(model: Any, episodes: int, seed: int) -> np.ndarray:
    envs, rng = [make_env() for _ in range(episodes)], np.random.default_rng(seed)
    seen = np.stack([env.reset(seed=seed + i)[0] for i, env in enumerate(envs)])
    returns, playing = np.zeros(episodes), list(range(episodes))
    while playing:
        inputs = prepare_and_normalize_obs(model, {"obs": torch.tensor(seen)})
        actions = model(inputs, torch.zeros(episodes, 1))["action_logits"].argmax(1).numpy()
        explores = rng.random(episodes) < JOB["epsilon"]
        actions = np.where(explores, rng.integers(envs[0].action_space.n, size=episodes), actions)
        for i in list(playing):
            seen[i], reward, terminated, truncated, _ = envs[i].step(int(actions[i]))
            returns[i] += reward
            if terminated or truncated:
                playing.remove(i)
    return returns


def run() -> dict[str, Any]:
    began = time.time() - (time.monotonic() - JOB["started"])
    with tempfile.TemporaryDirectory() as folder:
        config, env = train(folder), make_env()
        spaces = gym.spaces.Dict(obs=env.observation_space), env.action_space
        model, reached = create_actor_critic(config, *spaces).eval(), False
        files = sorted(Path(folder).rglob("checkpoint_*.pth"), key=os.path.getmtime)
        best = -np.inf, None
        for number, file in enumerate(files):
            saved = torch.load(file, weights_only=False)
            model.load_state_dict(saved["model"])
            if (score := play(model, EPISODES, 10**6).mean()) >= JOB["goal"]:
                fresh = 2 * 10**6 + number * CONFIRMATION_EPISODES
                score = play(model, CONFIRMATION_EPISODES, fresh).mean()
                if reached := bool(score >= JOB["goal"]):
                    break
            best = max(best, (score, saved["model"]), key=lambda one: one[0])
        else:
            model.load_state_dict(best[1])
        seconds = round(file.stat().st_mtime - began, 1)
    return {
        "seconds": seconds,
        "evaluating_seconds": 0,
        "score": play(model, UNSEEN_EPISODES, 1000 * JOB["seed"]).mean(),
        "env_steps": saved["env_steps"],
        "reached": reached,
    }


if __name__ == "__main__":
    print(json.dumps(run()))
