algorithm: sac:SAC
env: {id: Pendulum-v1}
evaluation: {episodes: 50, envs: 100}
stop: {eval_return: -170, seconds: 300}
