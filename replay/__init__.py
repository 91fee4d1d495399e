"""Replay: a prioritized table, or a queue of rollouts. It knows no algorithm and needs no torch."""
