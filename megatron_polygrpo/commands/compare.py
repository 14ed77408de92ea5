"""Compare evaluations with the first: accuracy by language, and paired differences with intervals and p-values."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from megatron_polygrpo.commands._evaluating import present


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("base", metavar="A", type=Path, help="an evaluation's folder, or a run's for its newest model")
    parser.add_argument("others", metavar="B", type=Path, nargs="+", help="others; each difference is B - A")
    parser.add_argument("--out", type=Path, help="a folder for the tables as CSV, Markdown and LaTeX")
    parser.add_argument("--allow-unlike", action="store_true", help="compare across prompts or sampling, marked so")


def run(args: Namespace) -> None:
    from megatron_polygrpo.analysis.comparison import comparison_tables

    present(comparison_tables([args.base, *args.others], args.allow_unlike), args.out)
