"""PettingZoo and OpenSpiel games, as environments for one team or for opposed sides."""
