algorithm: own_parts:PlainDQN
env:
  id: own_parts:make_corridor
  kwargs: {length: 6}
  wrappers:
    - {id: own_parts:WithNoise, kwargs: {size: 4}}
  fields: [cell]
agent:
  network:
    encoder: {id: own_parts:Waves, kwargs: {waves: 8}}
stop: {eval_return: -5, env_steps: 100_000}
