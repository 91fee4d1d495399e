# R2D2 with VDN and SAD on Hanabi-Small, from the game's own observation. The best score is 10.
extends: hanabi-small
algorithm: r2d2
team: {sad: true, card_beliefs: false}
agent:
  gamma: 0.98
  sequence_length: 8
  stride: 8
  burn_in: 0
  network: {hidden: [256], core: gru, lstm: 96}
learner: {batch_size: 48, lr_decay_updates: 75_000}
stop: {env_steps: 1.6e7}
