# R2D2 on POPGym's RepeatPreviousEasy: name the suit of an earlier card. The best return is 1.
algorithm: r2d2
env: {id: popgym-RepeatPreviousEasy-v0}
# Actions do not change what comes next, so a long horizon would only add noise.
agent:
  gamma: 0.1
  n_step: 1
  loss: squared
  sequence_length: 16
  stride: 16
  network: {hidden: [], lstm: 32}
actors: {epsilon: 0.8, epsilon_spread: 1, hold: 1, epsilon_decay_updates: 0}
replay: {warmup: 500, ratio: 10}
learner: {batch_size: 32, lr: 3e-2}
evaluation: {episodes: 25, envs: 50, every: 1000}
stop: {eval_return: 0.99, seconds: 300}
