"""Benchmarks of svcr against its baselines: `python -m benchmarks --help`."""

import sys
from pathlib import Path

from svcr.process import tune_process

tune_process()  # as the command line does. It applies to the baselines too

ROOT = Path(__file__).resolve().parent.parent

# The `literal` and `toy` modules are in tests/.
sys.path.append(str(ROOT / "tests"))
