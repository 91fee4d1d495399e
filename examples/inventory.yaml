env:
  id: inventory:Inventory
  metrics: {holding_cost_today: sum}
evaluation: {every: 10_000}
learner: {lr_decay_updates: 12_000, lr_final: 1e-4}
stop: {env_steps: 400_000}
