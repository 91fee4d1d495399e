# Hanabi-Small: 2 players, 2 colours, hands of 2, 3 hints and 1 life. The best score is 10.
env:
  library: openspiel
  id: hanabi
  kwargs: {players: 2, colors: 2, ranks: 5, hand_size: 2, max_information_tokens: 3, max_life_tokens: 1}
team: {method: vdn, card_beliefs: true, auxiliary_weight: 0.5, show_seat: false}
stop: {env_steps: 1.7e7}
