# DPG on MuJoCo, tuned for two CPU cores. Choose another task with `env.id=Hopper-v5`.
algorithm: {id: dpg, kwargs: {width: 256}}
env: {id: HalfCheetah-v5}
agent: {n_step: 4, network: {hidden: [256], scale_factor: 1}}
replay: {capacity: 1_000_000, warmup: 5000, ratio: 12}
learner: {lr_decay_updates: 35_000, lr_final: 2.5e-4}
evaluation: {episodes: 8, confirmation_episodes: 16, envs: 8, every: 50_000}
stop: {env_steps: 3e6}
