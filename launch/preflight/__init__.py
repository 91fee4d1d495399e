"""What is tried and checked before any role of a run starts."""
