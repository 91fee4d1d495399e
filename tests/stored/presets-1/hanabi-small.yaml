# Hanabi-Small: 2 players, 2 colours, hands of 2, 3 hints and 1 life. The best score is 10.
env:
  library: openspiel
  id: hanabi
  kwargs: {players: 2, colors: 2, ranks: 5, hand_size: 2, max_information_tokens: 3, max_life_tokens: 1}
team: {method: vdn, card_beliefs: true, auxiliary_weight: 0.5, show_seat: false}
agent:
  gamma: 0.97
  n_step: 2
  network: {hidden: [256, 128], normalize_inputs: false, output_scale: 1}
actors: {envs: 256, epsilon: 0.3, redraw_epsilon: true, hold: 1, epsilon_decay_updates: 0}
replay: {capacity: 500_000, warmup: 10_000, ratio: 2}
learner:
  batch_size: 256
  lr: 1.5e-3
  lr_decay_updates: 125_000
  lr_final: 2e-5
  target_every: 100
  soft_target: false
evaluation: {episodes: 2000, envs: 500, every: 500_000}
stop: {env_steps: 1.7e7}
