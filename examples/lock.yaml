env: {id: lock:Lock}
start: {demonstrations: lock:teacher}
evaluation: {metric: is_success}
stop: {eval_metric: 1, seconds: 60}
