"""The run folder: its config, metrics, provenance, summary and kept policies."""
