"""Whether a recipe learns as well when many of its groups are carried over.

`rollout.carry_over` cannot carry a third of the quickstart's groups, since about that many run to the length limit. So
this fixes each step's budget of tokens instead.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks import work

FIXED_BUDGET = """
from megatron_polygrpo.rollout.drafts import TokenBudget
TokenBudget.tokens = lambda self: {tokens}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="+", help="as for `polygrpo train`, with data.validation")
    parser.add_argument("--tokens", type=int, required=True, help="the new tokens that a step gives a response")
    args = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch) / "run"
        arguments = [*args.config, "rollout.carry_over=0.33", f"run.dir={run}"]
        steps = work.train(arguments, run, FIXED_BUDGET.format(tokens=args.tokens))
    figures = {
        "carried_by_step": [step["carried"] for step in steps],
        "stale_tokens_by_step": [round(step["stale_tokens"], 2) for step in steps],
        "held_out_accuracy": steps[-1]["validation/lenient"],
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
