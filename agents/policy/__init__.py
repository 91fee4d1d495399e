"""A trained agent: running it, saving it and exporting it."""
