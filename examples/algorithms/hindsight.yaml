algorithm: hindsight:Hindsight
env: {id: hindsight:BitFlip, kwargs: {bits: 16}}
evaluation: {episodes: 50, envs: 100, metric: is_success}
stop: {eval_metric: 0.98, seconds: 300}
