# The speed benchmarks' small R2D2, on POPGym.
algorithm: r2d2
env: {id: popgym-RepeatPreviousEasy-v0}
agent:
  gamma: 0.5
  n_step: 1
  sequence_length: 12
  stride: 12
  time_baseline: 0
  network: {hidden: [64], core: lstm, normalize_inputs: false, output_scale: 1}
actors: {envs: 64, hold: 1, epsilon_decay_updates: 0}
replay: {ratio: 8}
learner: {lr: 3e-3, target_every: 50, soft_target: false}
