# Ape-X on MinAtar, with the defaults. Choose another game with `env.id=MinAtar/Asterix-v0`.
env: {id: MinAtar/Breakout-v0, max_episode_steps: 10_000}  # the games have no time limit
# As in MinAtar's paper. `qtroupe eval` is greedy.
evaluation: {epsilon: 0.1, envs: 100, every: 100_000}
stop: {env_steps: 5e6}
