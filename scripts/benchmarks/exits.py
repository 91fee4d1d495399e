"""How a benchmark that keeps its results ends early."""

import sys
from collections.abc import Callable

from defaults_sides import RunFailedError

from qtroupe.core.errors import ConfigError


def run_benchmark(main: Callable[[], None]) -> None:
    try:
        main()
    except (ConfigError, RunFailedError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from here.", file=sys.stderr)
        sys.exit(130)
