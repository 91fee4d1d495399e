algorithm: apex
seed: 0
env:
  id: item_envs:Shelf
  library: gymnasium
  sides: null
  kwargs: {form: dicts}
  wrappers: []
  fields: null
  sets:
    items:
      pick: true
      further_actions: null
      max_items: null
      padding: null
      present: null
      fields: []
  mask: auto
  max_episode_steps: null
  native: true
  frame_stack: null
  metrics: {}
  sticky_actions: null
  life_loss: ignore
  on_error: stop
  single_copy: false
  index_kwarg: null
agent:
  gamma: 0.996
  gamma_warmup: 0.0
  n_step: 2
  trace: 0.0
  reward_clip: null
  value_rescaling: false
  loss: huber
  action_gap: 0.5
  action_gap_limit: null
  double_q: false
  time_baseline: 0.0
  munchausen: 0.0
  munchausen_temperature: 0.03
  sequence_length: 16
  burn_in: 4
  stride: null
  priority_eta: 0.9
  rollout_length: 64
  rollout_mode: overlapped
  bins: 11
  joint_limit: 256
  network:
    hidden: [8]
    item_hidden: [8, 8]
    encoder: null
    conv: null
    core: lstm
    head: null
    lstm: 64
    lstm_layers: 1
    normalize_inputs: true
    calendar: true
    egocentric: false
    focus_channel: null
    focus_radius: 4
    layer_norm: true
    subtract_background: false
    output_scale: null
    scale_factor: 0.3
team: {method: independent, average_rewards: false, show_seat: true, sad: false, 
    auxiliary_weight: 0.0, card_beliefs: false, other_play: false}
self_play:
  pool_share: 0.0
  pool_size: 16
  opponents: []
actors: {count: 1, envs: 2, workers: 0, inference: local, exploration: null, 
    epsilon: 0.4, epsilon_spread: 7.0, epsilon_decay_updates: 600, hold: 1, 
    patience: null, redraw_epsilon: false, stagger: true}
inference: {count: 1, batch_size: 1024, max_wait: 0.002, device: auto, threads: 
    1}
replay: {capacity: 128, max_bytes: null, warmup: 40, ratio: 2.0, max_ratio: null,
  alpha: 0.3, beta: 0.4, block_length: null, compression: zstd, shards: 1}
learner: {count: 1, batch_size: 16, optimizer: adam, lr: 0.0025, 
    lr_decay_updates: auto, lr_schedule: linear, lr_warmup_updates: 0, lr_final: 
    1e-05, adam_eps: 1e-08, max_grad_norm: 10.0, target_every: 20, soft_target: 
    true, publish_every: 10, relays: null, prefetch: 4, device: auto, threads: 
    null, precision: auto, cuda_graphs: true}
evaluation:
  episodes: 2
  confirmation_episodes: 2
  envs: 32
  schedule: grid
  every: 100
  cpu_share: 0.05
  epsilon: 0.0
  time_limit: null
  max_steps: 10000
  env: {}
  metric: null
  lower_is_better: false
  opponents: [random]
start: {weights: null, demonstrations: null, episodes: null, share: 0.25, 
    imitation: 1.0, imitation_updates: 2000}
checkpoint: {every: 60.0, keep: 2, replay: true, if_lost: refuse, policy_every: 
    null}
stop: {env_steps: 300, seconds: null, eval_return: null, eval_metric: null}
cluster: {coordinator: tcp://127.0.0.1:7700, bind: null, port: null, advertise: 
    null, key_file: null, insecure: false, timeout: 600.0}
