"""Sends a run's evaluations to MLflow as they come: `python tracker.py`, then `mlflow ui`.

Any other tracker needs only another `log`.
"""

from typing import Any

import mlflow

from qtroupe.launch import train


def log(line: dict[str, Any]) -> None:
    metrics = {name: value for name, value in line.items() if name != "kind"}
    mlflow.log_metrics(metrics, step=line["env_steps"])


with mlflow.start_run():
    summary = train("cartpole", {"stop.env_steps": 20_000}, on_evaluation=log)
    mlflow.log_artifact(str(summary.run_dir / "config.yaml"))
