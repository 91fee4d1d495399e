"""The update loop, and the weights that it publishes."""
