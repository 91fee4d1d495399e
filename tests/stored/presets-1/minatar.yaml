# Ape-X on MinAtar, tuned for two CPU cores. Choose another game with `env.id=MinAtar/Asterix-v0`.
env: {id: MinAtar/Breakout-v0, max_episode_steps: 10_000}  # the games have no time limit
agent:
  munchausen: 0.9
  network:
    focus_channel: 0  # which marks the player in all five games
    normalize_inputs: false
    output_scale: 1
actors: {envs: 128, hold: 10, epsilon_decay_updates: 0}
replay: {capacity: 500_000, warmup: 10_000, ratio: 2, block_length: 32}
learner: {lr: 2e-3, lr_decay_updates: 30_000, lr_final: 3e-4, target_every: 50}
# As in MinAtar's paper. `qtroupe eval` is greedy.
evaluation: {epsilon: 0.1, episodes: 64, envs: 64, every: 100_000}
stop: {env_steps: 5e6}
