"""The prioritized replay server. It knows no algorithm and never imports torch."""
