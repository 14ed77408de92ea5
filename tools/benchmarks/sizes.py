"""Whether this is a trial at a tiny size, which shows only that a benchmark runs. `tools/bench.py --tiny` sets it."""

import os

TINY = "POLYGRPO_BENCH_TINY" in os.environ
