algorithm: vtrace:VTrace
env: {id: CartPole-v1}
agent: {network: {hidden: [64, 64]}}
evaluation: {episodes: 50, envs: 100}
stop: {eval_return: 495, seconds: 300}
