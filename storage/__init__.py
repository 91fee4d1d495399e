"""Atomic files, archives, and the upgrade of every older format."""
