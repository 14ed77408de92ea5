"""Train and evaluate polyGRPO and matched controls over several seeds. The same command resumes."""

from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path

from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.commands._arguments import add_config
from megatron_polygrpo.commands._studying import add_options, carry_out


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--arms",
        default="polygrpo,grpo-english",
        help="variants' names or YAML files, with commas; the first is tested against the rest (default: %(default)s)",
    )
    add_options(parser, seeds=3)
    parser.add_argument("--evaluate", action="store_true", help="CONFIG is a study's trained run: only evaluate it")


def run(args: Namespace) -> None:
    from megatron_polygrpo.analysis.study import plan_study

    if args.evaluate:
        require(not args.extras, "--evaluate takes its settings from the run.")
        _evaluate(RunFolder(Path(args.config).resolve()))
    else:
        carry_out(*plan_study(args.config, args.extras, args.arms.split(","), args.seeds), args)


def _evaluate(trained: RunFolder) -> None:
    from filelock import FileLock, Timeout

    from megatron_polygrpo.analysis.likeness import Unlike
    from megatron_polygrpo.analysis.study import BASE, STUDY, Study
    from megatron_polygrpo.analysis.study_table import study_tables
    from megatron_polygrpo.base.attempt import Attempt, holding, read_attempt
    from megatron_polygrpo.evaluation.tables import save_tables
    from megatron_polygrpo.launch.study_runs import evaluate_base, evaluate_run

    folder = trained.path.parent.parent
    require((folder / STUDY).exists() and trained.export.exists(), f"{trained.path} is not a study's trained run.")
    study = Study(folder)
    with holding(trained), Attempt(trained) as attempt:
        attempt.begin("evaluating")
        evaluate_run(trained.path)
        if study.base_is_due(trained.path):
            with suppress(Timeout), FileLock(folder / ".base.lock", timeout=0):  # else another job is at it
                evaluate_base(trained.path, folder / BASE)
    with FileLock(folder / ".table.lock"):  # the array's last job leaves the tables
        left = [study.run(*run) for run in study.unfinished()]
        is_last = not left or (study.swept and all(read_attempt(run).get("state") == "failed" for run in left))
        if is_last and study.has_a_finished_arm():
            with suppress(Unlike):  # the run is done; `polygrpo study` says why there are no tables
                save_tables(study_tables(study), folder / "tables")
