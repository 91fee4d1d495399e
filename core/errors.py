"""The ways in which a run goes wrong. Each message is complete enough to show as it is."""


class ConfigError(ValueError):
    """Bad usage or configuration, found before training starts. Exit status 2."""


class RunError(RuntimeError):
    """The run failed. Exit status 1."""


class CrashError(RunError):
    """This process cannot go on, but the run can, with a new process in its place."""
