"""The process that libFuzzer drives: `fuzz_target.py TARGET CORPUS SECONDS [FILE...] [-flag=N...]`.

It ends after that many seconds of CPU time, so a loaded machine does not shorten the work. With
files, it runs only those, which repeats a finding.
"""

import collections
import importlib
import json
import os
import random
import resource
import sys
import time
from pathlib import Path

TARGETS = ("messages", "archives")
MEMORY_MIB = 256  # of address space, that an input may take beyond what the process has
_INSTRUMENTED = ["qtroupe", "zipfile", "numpy.lib._format_impl", "numpy.lib._npyio_impl"]


def main() -> None:
    name, corpus, seconds, *rest = sys.argv[1:]
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    import atheris

    sys.modules.pop("zipfile", None)  # so that it is imported again, with instruments
    with atheris.instrument_imports(include=_INSTRUMENTED):
        target = importlib.import_module(f"fuzz_{name}").Target(Path(corpus).parent)
    outcomes: collections.Counter[str] = collections.Counter()
    started = time.process_time()

    def run(data: bytes) -> None:
        if outcomes.total() % 1000 == 0:  # Atheris leaks some tens of bytes for each input
            _cap_memory()
        outcomes[target.run(data)] += 1
        if time.process_time() - started >= float(seconds):
            print("outcomes:", json.dumps(outcomes), flush=True)
            os._exit(0)  # to libFuzzer, any other way out is a finding

    def mutate(data: bytes, max_size: int, seed: int) -> bytes:
        def scramble(part: bytes) -> bytes:
            return atheris.Mutate(part, min(2 * len(part) + 16, max_size))

        rng = random.Random(seed)
        sealed = target.mutate(data, rng, scramble) if rng.random() < 0.75 else None
        return (sealed or scramble(data))[:max_size]

    inputs = [] if any(not word.startswith("-") for word in rest) else [corpus]
    atheris.Setup([sys.argv[0], *inputs, *rest], run, custom_mutator=mutate)
    atheris.Fuzz()


def _cap_memory() -> None:
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    cap = pages * resource.getpagesize() + MEMORY_MIB * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (cap, resource.getrlimit(resource.RLIMIT_AS)[1]))


if __name__ == "__main__":
    main()
