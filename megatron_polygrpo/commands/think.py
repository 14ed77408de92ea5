"""Run the Polyglot Thinking Experiment: answer every question in every language. The same command resumes."""

from argparse import ArgumentParser, Namespace

from megatron_polygrpo.commands._evaluating import add_model, open_evaluation, present


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--respond-in", metavar="LANGUAGES", help="codes, with commas; unset, the questions' languages")
    parser.add_argument("--matrix-only", action="store_true", help="skip pass@k, which is two thirds of the work")


def run(args: Namespace) -> None:
    evaluation = open_evaluation(args.model, args.extras, one_benchmark=True)

    from megatron_polygrpo.evaluation.scores import Scores
    from megatron_polygrpo.evaluation.thinking import thinking_tables

    evaluator = evaluation.thinking(args.respond_in.split(",") if args.respond_in else [], not args.matrix_only)
    folder = evaluation.run(evaluator, "think", args.out, args.lens)
    present(thinking_tables(Scores(folder)), folder / "tables")
