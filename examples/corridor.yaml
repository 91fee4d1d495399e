env: {id: corridor:Corridor-v0}
stop: {eval_return: -7}
