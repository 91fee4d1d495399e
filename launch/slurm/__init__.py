"""Runs and sweeps as Slurm jobs."""
