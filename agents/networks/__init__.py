"""The parts that networks are made of: encoders, memory cores, heads and scales."""
