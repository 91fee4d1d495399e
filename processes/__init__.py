"""Child processes, the fork server, the watchdog, signals, and the machine's limits.

Every process that qtroupe starts is a `Child` (child.py). Between the two stands a keeper
(keeper.py), which ends all that the child has started. Nothing here knows of roles.
"""
