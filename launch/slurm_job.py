"""The program that a Slurm job runs. The `job.sh` in stored run folders calls it by this name."""

import sys

from ..processes.user_code import take_arguments
from .slurm.job import main

sys.exit(main(*take_arguments()))
