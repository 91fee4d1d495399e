algorithm: qr_dqn:QRDQN
env: {id: CartPole-v1}
agent: {n_step: 8, network: {hidden: [64, 64]}}
actors: {envs: 64, epsilon: 0.6, epsilon_spread: 1, hold: 1, epsilon_decay_updates: 0}
replay: {ratio: 4}
learner: {lr: 1e-3}
evaluation: {episodes: 50, envs: 100}
stop: {eval_return: 495, seconds: 300}
