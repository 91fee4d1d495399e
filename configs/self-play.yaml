# Self-play in any OpenSpiel game: set env.id. For a PettingZoo game, also env.library=pettingzoo.
algorithm: mmd
env: {library: openspiel, id: tic_tac_toe, sides: auto}
stop: {seconds: 300}
