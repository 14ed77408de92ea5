"""Write one HTML file about a run, an evaluation, a study or a sweep, with its tables and plots beside it."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="[LABEL=]DIR", help="the folder of a run, an evaluation, a study or a sweep")
    parser.add_argument("--out", type=Path, help="the file to write, beside tables/ and plots/; unset, in DIR")
    parser.add_argument("--against", action="append", default=[], metavar="[LABEL=]RUN", help="a control to plot")
    parser.add_argument("--detector", help="a fastText model, to label the responses afresh")
    parser.add_argument("--step", action="append", default=[], type=int, help="show all of this step's groups")


def run(args: Namespace) -> None:
    from megatron_polygrpo.analysis.names import read_labelled
    from megatron_polygrpo.analysis.report import write_report
    from megatron_polygrpo.grading.language_id import LanguageDetector

    subject = read_labelled(args.folder)
    page = args.out or subject.folder / "report.html"
    detector = args.detector and LanguageDetector(args.detector)
    write_report(subject, page, [read_labelled(word) for word in args.against], detector, args.step)
    print(page)
