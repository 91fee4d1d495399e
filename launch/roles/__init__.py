"""Builds each role from a run's plan, and runs it in a process."""
