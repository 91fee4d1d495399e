algorithm: boltzmann:Boltzmann
env: {id: CartPole-v1}
agent: {n_step: 8, loss: squared, network: {hidden: [64, 64]}}
actors: {envs: 64}
replay: {ratio: 4}
learner: {lr: 1e-3}
evaluation: {episodes: 50, envs: 100}
stop: {eval_return: 495, seconds: 300}
