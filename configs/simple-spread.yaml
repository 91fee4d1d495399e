# VDN on PettingZoo's simple spread: three players move at once, to cover three landmarks.
env: {library: pettingzoo, id: mpe/simple_spread-v4}
# Each player is also charged for its own collisions.
team: {method: vdn, average_rewards: true, show_seat: false}
agent: {gamma: 0.9}
evaluation: {episodes: 100}
stop: {seconds: 280}
