# R2D2 (Kapturowski et al. 2019) on Atari, with the settings that SEED RL publishes.
# It is sized for a GPU and many cores. Choose another game with `env.id=ALE/Breakout-v5`.
#
# It departs from them in these:
# - The dueling head sits right on the LSTM, with no layers of 512 of its own.
# - A sequence carries n − 1 more steps, so its last targets are as long as the others, and the
#   burn-in is padded at a game's start, so the first steps are trained on too.
# - The 256 environments are stepped by 4 actors with their own networks.
# - A game that is cut after 30 minutes bootstraps from its last frame.
# - It stops after ten billion frames.
algorithm: r2d2
env:
  id: ALE/Pong-v5
  sticky_actions: false
  life_loss: ignore
  kwargs: {full_action_space: true, use_fire_reset: false}
agent:
  gamma: 0.997
  n_step: 5
  loss: squared
  value_rescaling: true
  time_baseline: 0
  burn_in: 40
  sequence_length: 80
  stride: 80
  priority_eta: 0.9
  network:
    conv: null  # the Nature network's
    subtract_background: false
    hidden: [512]
    core: lstm
    lstm: 512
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
  capacity: 8e6  # 100,000 sequences
  warmup: 400_000  # 5,000 sequences
  ratio: 0.75
  alpha: 0.9
  beta: 0.6
  block_length: 40
  compression: zstd
learner:
  batch_size: 64
  lr: 1e-4
  lr_decay_updates: null
  # SEED RL sums the loss over a sequence's 80 steps, and ours is their mean. So its ε of 1e-3 and
  # its clip of 80 are divided by 80.
  adam_eps: 1.25e-5
  max_grad_norm: 1
  target_every: 2500
  prefetch: 2
  soft_target: false
evaluation: {episodes: 10, envs: 10, every: 1e6, epsilon: 0.001}
checkpoint: {every: 600}
stop: {env_steps: 2.5e9}
