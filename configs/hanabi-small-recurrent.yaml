# R2D2 with VDN and SAD on Hanabi-Small, from the game's own observation. The best score is 10.
algorithm: r2d2
env:
  library: openspiel
  id: hanabi
  kwargs: {players: 2, colors: 2, ranks: 5, hand_size: 2, max_information_tokens: 3, max_life_tokens: 1}
team: {method: vdn, sad: true, auxiliary_weight: 0.5, show_seat: false}
stop: {env_steps: 1.6e7}
