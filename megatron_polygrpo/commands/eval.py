"""Evaluate a model on benchmarks. The same command resumes."""

import json
from argparse import ArgumentParser, Namespace

from megatron_polygrpo.commands._evaluating import add_model, check_settings, present


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--json", action="store_true", help="print the folder and the accuracies as one JSON object")


def run(args: Namespace) -> None:
    check_settings(args.extras)

    from megatron_polygrpo.evaluation.benchmark_tables import benchmark_tables
    from megatron_polygrpo.evaluation.measures import measure_tables
    from megatron_polygrpo.evaluation.scores import Scores
    from megatron_polygrpo.evaluation.standalone import Evaluation
    from megatron_polygrpo.evaluation.target import find_run, run_settings

    evaluation = Evaluation(args.model, run_settings(find_run(args.model)), args.extras)
    folder = evaluation.run(evaluation.benchmarks(), "eval", args.out, args.lens)
    scores = Scores(folder)
    present([*benchmark_tables(scores), *measure_tables(scores)], folder / "tables", quietly=args.json)
    if args.json:
        print(json.dumps({"folder": str(folder), "metrics": scores.metrics()}))
