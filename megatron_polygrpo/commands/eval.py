"""Evaluate a model on benchmarks. The same command resumes."""

import json
from argparse import ArgumentParser, Namespace

from megatron_polygrpo.commands._evaluating import add_model, open_evaluation, present


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--json", action="store_true", help="print the folder and the accuracies as one JSON object")


def run(args: Namespace) -> None:
    evaluation = open_evaluation(args.model, args.extras)

    from megatron_polygrpo.evaluation.benchmark_tables import benchmark_tables
    from megatron_polygrpo.evaluation.measures import measure_tables
    from megatron_polygrpo.evaluation.scores import Scores

    folder = evaluation.run(evaluation.benchmarks(), "eval", args.out, args.lens)
    scores = Scores(folder)
    present([*benchmark_tables(scores), *measure_tables(scores)], folder / "tables", quietly=args.json)
    if args.json:
        print(json.dumps({"folder": str(folder), "metrics": scores.metrics()}))
