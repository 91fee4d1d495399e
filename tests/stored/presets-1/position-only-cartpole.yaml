# R2D2 on POPGym's PositionOnlyCartPoleEasy, which hides the velocities. The best return is 1.
algorithm: r2d2
env: {id: popgym-PositionOnlyCartPoleEasy-v0}
agent:
  gamma: 0.97
  n_step: 5
  sequence_length: 8
  stride: 8
  burn_in: 2
  network: {hidden: [32], lstm: 32}
actors: {epsilon: 0.6, epsilon_spread: 1, hold: 1, epsilon_decay_updates: 0}
learner: {batch_size: 128, lr: 4e-3, target_every: 10}
stop: {eval_return: 0.985, seconds: 300}
