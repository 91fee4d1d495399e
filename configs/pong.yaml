# Ape-X on Pong from 84×84 pixels, tuned for two CPU cores. The best return is 21.
env: {id: ALE/Pong-v5, sticky_actions: false}
agent:
  gamma: 0.97  # a point is decided within some 30 steps
  n_step: 5
  action_gap: 0.8
  network:
    conv: light
    hidden: [256]
    subtract_background: true  # the ball is a few pixels of 7,056
    normalize_inputs: false
    output_scale: 1
actors: {envs: 16, epsilon: 0.3, epsilon_spread: 4, hold: 1, epsilon_decay_updates: 0}
# At this ratio the emulator and the learner each fill about one core.
replay: {capacity: 100_000, warmup: 4000, ratio: 3.5, block_length: 8, compression: lz4}
learner: {batch_size: 64, lr: 9e-4, lr_decay_updates: null, target_every: 40, soft_target: false}
# A game has 2,000 steps or more, and evaluation takes its CPU time from training. Two
# players can also keep a rally going for ever.
evaluation:
  episodes: 2
  confirmation_episodes: 10
  envs: 10
  every: 25_000
  time_limit: 3500
  cpu_share: 0.1
stop: {eval_return: 18.7, seconds: 800}
