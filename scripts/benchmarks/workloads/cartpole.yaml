# The speed benchmarks' small Ape-X.
env: {id: CartPole-v1}
agent:
  gamma: 0.99
  n_step: 8
  action_gap: 0
  double_q: true
  time_baseline: 0
  loss: squared
  network: {hidden: [64, 64], normalize_inputs: false, output_scale: 1}
replay: {ratio: 8, alpha: 0.6}
learner: {lr: 2e-3, target_every: 25, soft_target: false}
