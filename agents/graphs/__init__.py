"""Recorded updates: CUDA graphs, and tapes on a CPU."""
