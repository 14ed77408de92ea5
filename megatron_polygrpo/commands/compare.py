"""Compare evaluations with the first: accuracy by language, and paired differences with intervals and p-values."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from megatron_polygrpo.commands._evaluating import present


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("base", metavar="[LABEL=]A", help="an evaluation's folder, or a run's for its newest model")
    parser.add_argument("others", metavar="[LABEL=]B", nargs="+", help="others; each difference is B - A")
    parser.add_argument("--out", type=Path, help="a folder for the tables, the plots of the gains, and a page of both")
    parser.add_argument("--allow-unlike", action="store_true", help="compare across prompts or sampling, marked so")


def run(args: Namespace) -> None:
    from megatron_polygrpo.analysis.comparison import Comparison
    from megatron_polygrpo.analysis.names import read_labelled

    comparison = Comparison([read_labelled(word) for word in (args.base, *args.others)], args.allow_unlike)
    tables = comparison.tables()
    present(tables, args.out)
    if args.out:
        from megatron_polygrpo.analysis.comparison_page import write_comparison

        print(write_comparison(comparison, tables, args.out))
