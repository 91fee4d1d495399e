# Hanabi with SAD and the auxiliary task (Hu and Foerster 2019), as hanabi_SAD publishes it.
# It is sized for a GPU and many cores. `env.kwargs.players` may be 2 to 5.
#
# It departs from the published settings in these:
# - A game that runs out of lives scores 0, in training too.
# - The belief over cards is added to the canonical observation instead of replacing a part of it. It
#   counts the partners' hands, and comes with the chances that cards are playable or useless.
# - Partners see which move was greedy, and not which cards it would have shown or touched.
# - The LSTM also gets the player's previous action and reward.
# - A game of more than 80 turns goes on in a second sequence, instead of being lost.
# - A batch is 64 games for any number of players, and the 6,400 games are in 16 actors.
algorithm: r2d2
env: {library: openspiel, id: hanabi, kwargs: {players: 2}}
team: {method: vdn, sad: true, card_beliefs: true, auxiliary_weight: 0.25, show_seat: false}
agent:
  gamma: 0.999
  n_step: 3
  time_baseline: 0
  burn_in: 0
  sequence_length: 80
  stride: 80
  priority_eta: 0.9
  network:
    hidden: [512]
    core: lstm
    lstm: 512
    lstm_layers: 2
    layer_norm: false
    normalize_inputs: false
    output_scale: 1
actors:
  count: 16
  envs: 400
  epsilon: 0.1
  epsilon_spread: 7
  redraw_epsilon: true
  hold: 1
  epsilon_decay_updates: 0
replay:
  capacity: 4_600_000  # 65,536 games of 70 turns
  warmup: 50_000
  ratio: null
  alpha: 0.9
  beta: 0.6
learner:
  batch_size: 64
  lr: 6.25e-5
  lr_decay_updates: null
  # hanabi_SAD sums the loss over a game's turns, and ours is their mean. So its ε of 1.5e-5 and its
  # clip of 5 are divided by 65, about the turns of a well-played game.
  adam_eps: 2.308e-7
  max_grad_norm: 0.07692
  target_every: 2500
  soft_target: false
evaluation: {episodes: 1000, envs: 250, every: 1e6}
checkpoint: {every: 600}
