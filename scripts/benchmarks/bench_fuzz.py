"""Coverage-guided fuzzing of the message decoder and the archive reader, under a memory cap.

A target fails on any error but its own, on an allocation past the cap, and on a hang.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from commands import end, machine
from fuzz_target import MEMORY_MIB, TARGETS

_HANG_SECONDS = 60
_MAX_INPUT_BYTES = 2**16


def fuzz(target: str, folder: Path, seconds: int, seed: int) -> dict[str, Any]:
    """Runs libFuzzer on one target, in a process of its own, up to its first finding."""
    command = [
        sys.executable,
        Path(__file__).with_name("fuzz_target.py"),
        target,
        folder / target,
        str(seconds),
        f"-seed={seed}",
        f"-timeout={_HANG_SECONDS}",
        f"-max_len={_MAX_INPUT_BYTES}",
        f"-artifact_prefix={folder / target}-",
        "-print_final_stats=1",
    ]
    log = folder / f"{target}.log"
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file)
        try:
            process.wait()
        finally:
            end(process)
    text = log.read_text(errors="replace")

    def last(pattern: str) -> str:
        return ["", *re.findall(pattern, text)][-1]

    outcomes = json.loads(last(r"outcomes: (.*)") or "{}")
    return {
        "survived": process.returncode == 0 and bool(outcomes),
        "cpu_seconds": seconds if outcomes else None,
        "inputs": sum(outcomes.values()) or int(last(r"number_of_executed_units: (\d+)") or 0),
        "edges": int(last(r"cov: (\d+)") or 0),
        "outcomes": dict(sorted(outcomes.items(), key=lambda item: -item[1])),
        "finding": last(r"Test unit written to (.*)") or None,
        "log": str(log),
    }


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench fuzz", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.add_argument("--target", action="append", choices=TARGETS, help="default: both")
    parser.add_argument("--seconds", type=int, default=600, help="of CPU time, for each target")
    parser.add_argument("--seed", type=int, default=0, help="default: a new one each time")
    parser.add_argument("--folder", type=Path, help="for the corpus, logs and findings; reusable")
    options = parser.parse_args()

    folder = (options.folder or Path(tempfile.mkdtemp(prefix="qtroupe-fuzz-"))).absolute()
    if not (folder / "messages").exists():
        from fuzz_seeds import write_seeds

        write_seeds(folder)
    results = {}
    for target in options.target or TARGETS:
        result = results[target] = fuzz(target, folder, options.seconds, options.seed)
        verdict = f"survived {options.seconds} s of CPU time and"
        if not result["survived"]:
            verdict = f"FAILED (see {result['log']}) after"
        lines = [
            f"{target}: {verdict} {result['inputs']:,} inputs, with {result['edges']:,} edges "
            f"covered and {MEMORY_MIB} MiB to allocate",
            *(f"  {count:>9,}  {outcome}" for outcome, count in result["outcomes"].items()),
        ]
        print("\n".join(lines), file=sys.stderr if options.json else sys.stdout, flush=True)
    if options.json:
        print(json.dumps({"machine": machine(), "targets": results, "ratios": {}}, indent=2))
    sys.exit(not all(result["survived"] for result in results.values()))


if __name__ == "__main__":
    main()
