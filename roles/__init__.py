"""What every role is built from: its place in a run, its addresses and its GPU."""
