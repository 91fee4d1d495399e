"""Cooperative PettingZoo and OpenSpiel games, as environments for a team of players."""
