"""The `qtroupe` command: its arguments and its terminal output."""
