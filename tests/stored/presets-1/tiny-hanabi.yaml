# SAD on OpenSpiel's tiny Hanabi: one card and one move each. Only a signal earns the best score, 10.
env: {library: openspiel, id: tiny_hanabi}
team: {method: vdn, sad: true}
# An observation holds the moves so far, so it needs no memory.
agent:
  gamma: 1
  n_step: 1
  loss: squared
  network: {hidden: [32], normalize_inputs: false, output_scale: 1}
actors:
  envs: 64
  epsilon: 0.5
  epsilon_spread: 1
  redraw_epsilon: true
  hold: 1
  epsilon_decay_updates: 0
# A short memory and large steps, so that a convention can give way to a better one.
replay: {capacity: 3000, ratio: 4}
learner: {batch_size: 128, lr: 1e-2, target_every: 10, soft_target: false}
evaluation: {episodes: 64, envs: 64, every: 2000}
stop: {eval_return: 10, seconds: 300}
