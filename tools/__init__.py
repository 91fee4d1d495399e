"""What works on a config or on a finished run: check, profile, eval, report, export and more."""
