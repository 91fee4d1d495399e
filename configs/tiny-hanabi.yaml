# SAD on OpenSpiel's tiny Hanabi: one card and one move each. Only a signal earns the best score, 10.
env: {library: openspiel, id: tiny_hanabi}
team: {method: vdn, sad: true}
agent: {network: {hidden: [32]}}
# A short memory and large steps, so that a convention can give way to a better one.
replay: {capacity: 3000}
learner: {lr: 1e-2}
stop: {eval_return: 10, seconds: 300}
