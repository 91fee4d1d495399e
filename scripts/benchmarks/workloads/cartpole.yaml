# The speed benchmarks' small Ape-X.
env: {id: CartPole-v1}
agent:
  n_step: 8
  loss: squared
  network: {hidden: [64, 64], normalize_inputs: false, output_scale: 1}
learner: {lr: 2e-3, target_every: 25, soft_target: false}
