algorithm: apex
seed: 0
env:
  id: known_envs:Cue-v0
  kwargs: {}
  max_episode_steps: null
  native: true
  on_error: stop
agent:
  gamma: 0.99
  n_step: 3
  value_rescaling: true
  loss: huber
  sequence_length: 2
  burn_in: 1
  stride: null
  priority_eta: 0.9
  network:
    hidden: [8]
    conv: null
    lstm: 4
    layer_norm: true
    output_scale: 1.0
actors: {count: 1, envs: 2, epsilon: 0.4, epsilon_spread: 7.0}
replay: {capacity: 100, warmup: 20, ratio: 8.0, alpha: 0.6, beta: 0.4, 
    block_length: 16, shards: 1}
learner: {count: 1, batch_size: 8, lr: 0.01, adam_eps: 1e-08, max_grad_norm: 
    10.0, target_every: 50, publish_every: 10, prefetch: 4, device: auto, 
    threads: null}
evaluation: {episodes: 4, envs: 32, every: 100, epsilon: 0.0, max_steps: 10000}
checkpoint: {every: 60.0, keep: 1, replay: true}
stop: {env_steps: 250, seconds: null, eval_return: null}
cluster: {coordinator: tcp://127.0.0.1:7700, bind: null, port: null, advertise: 
    null, key_file: null, insecure: false, timeout: 600.0}
