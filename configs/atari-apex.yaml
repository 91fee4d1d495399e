# Ape-X DQN (Horgan et al. 2018) on Atari, with the settings that rela publishes.
# It is sized for a GPU and many cores. Choose another game with `env.id=ALE/Breakout-v5`.
#
# It departs from them in these:
# - Adam takes the place of RMSprop, with the same learning rate and ε.
# - The value and the advantages share one layer of 512, where the paper gives each its own.
# - 256 environments in 4 actors stand in for the paper's 360 actors.
# - rela ends an episode of training at a lost life, and this one plays whole games.
#   `env.life_loss=terminal` does as rela does.
# - A game that is cut after 30 minutes bootstraps from its last frame.
# - It stops after a billion frames, not after five days.
env: {id: ALE/Pong-v5, sticky_actions: false, life_loss: ignore, kwargs: {use_fire_reset: false}}
agent:
  gamma: 0.997  # the paper has 0.99
  n_step: 3
  loss: huber
  reward_clip: 1
  action_gap: 0
  double_q: true
  time_baseline: 0
  network:
    conv: null  # the Nature network's
    subtract_background: false
    hidden: [512]
    layer_norm: false
    normalize_inputs: false
    output_scale: 1
actors:
  count: 4
  envs: 64
  epsilon: 0.4
  epsilon_spread: 7
  hold: 1
  epsilon_decay_updates: 0
  stagger: false
replay:
  capacity: 2e6
  warmup: 80_000
  ratio: null
  alpha: 0.6
  beta: 0.4
  block_length: 8
  compression: lz4
learner:
  batch_size: 512
  lr: 6.25e-5
  lr_decay_updates: null
  adam_eps: 1.5e-7
  max_grad_norm: 40
  target_every: 2500
  soft_target: false
evaluation: {episodes: 10, envs: 10, every: 1e6, epsilon: 0.001}
checkpoint: {every: 600}
stop: {env_steps: 2.5e8}
