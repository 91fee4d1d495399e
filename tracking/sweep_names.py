"""The names of a sweep's run folders, such as `learner.lr=0.01,seed=2`."""

import hashlib
import re

_LONGEST = 120


def run_name(point: list[str], seed: int) -> str:
    """The name for a point's `key=value` settings. If characters had to go, it ends in a digest."""
    whole = ",".join([*(one for one in point if not one.startswith("seed=")), f"seed={seed}"])
    name = re.sub(r"[^A-Za-z0-9_.,=+-]+", "_", whole.replace(", ", "-"))
    if name == whole and len(name) <= _LONGEST:
        return name
    return f"{name[-_LONGEST:]},{hashlib.sha256(whole.encode()).hexdigest()[:6]}"


def grid_keys(name: str) -> list[str] | None:
    """The keys of the grid, apart from the seed. None if a sweep did not give this name."""
    if not (match := re.fullmatch(r"(.*,)?seed=\d+(,[0-9a-f]{6})?", name)):
        return None
    return re.findall(r"(?:^|,)([\w.+-]+)=", match[1] or "")
