# DPG on MuJoCo, tuned for two CPU cores. Choose another task with `env.id=Hopper-v5`.
algorithm:
  id: dpg
  kwargs: {width: 256, noise: 0.3, noise_correlation: 0, target_noise: 0.2, centring: 0.01}
env: {id: HalfCheetah-v5}
agent: {gamma: 0.995, network: {scale_factor: 1}}
# A small replay, since so few updates are best spent on the newest steps.
replay: {capacity: 100_000, warmup: 5000, ratio: 10, alpha: 0.2}
learner: {lr: 2e-3, lr_decay_updates: 36_000, lr_final: 3e-4}
evaluation: {episodes: 8, confirmation_episodes: 16, envs: 8, every: 50_000}
stop: {env_steps: 3e6}
