"""Whole episodes, played for their score or to be recorded."""
