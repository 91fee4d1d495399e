"""Child processes, the fork server, the watchdog, signals, and the machine's limits."""
