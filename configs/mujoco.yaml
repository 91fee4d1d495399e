# DPG on MuJoCo, with the defaults. Choose another task with `env.id=Hopper-v5`.
algorithm: dpg
env: {id: HalfCheetah-v5}
evaluation: {episodes: 8, confirmation_episodes: 16, envs: 8, every: 50_000}
stop: {env_steps: 3e6}
