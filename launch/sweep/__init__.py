"""Sweeps: a run for each seed and point of a grid."""
