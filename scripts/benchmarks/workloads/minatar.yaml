# The speed benchmarks' MinAtar: its paper's network. It stays as it is when the preset is tuned.
env: {id: MinAtar/Breakout-v1, max_episode_steps: 10_000}
agent:
  n_step: 3
  action_gap: 0
  double_q: true
  time_baseline: 0
  network: {egocentric: false, hidden: [128], normalize_inputs: false, output_scale: 1}
actors: {envs: 64, hold: 1, epsilon_decay_updates: 0, stagger: false}
replay: {capacity: 500_000, warmup: 5000, ratio: 4, block_length: 32}
learner: {batch_size: 128, lr: 1e-3, lr_decay_updates: null, target_every: 200, soft_target: false}
evaluation: {every: 25_000, schedule: budget}
stop: {env_steps: 5e6}
