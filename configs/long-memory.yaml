# R2D2 with attention and a linear recurrence, for a cue far from its use. Set `env.id`.
algorithm: r2d2
env: {id: popgym-RepeatPreviousHard-v0}
agent:
  gamma: 0.94  # memory reaches back without it, and a long horizon only adds noise
  n_step: 1
  trace: 0.5
  sequence_length: 256
  stride: 256
  burn_in: 128  # covers the window, which is then not stored
  network: {hidden: [], core: hybrid}  # which has dense layers of its own
actors: {envs: 64, epsilon: 0.4, epsilon_spread: 3, hold: 1, epsilon_decay_updates: 100}
# A large replay keeps the failures that a good policy no longer makes.
replay: {capacity: 1_000_000, warmup: 2000, ratio: 4, block_length: 32}
learner: {batch_size: 8, lr: 2.5e-3, lr_decay_updates: 5500, lr_final: 2e-4}
evaluation: {episodes: 128, envs: 64, every: 70_000}
stop: {seconds: 120}
