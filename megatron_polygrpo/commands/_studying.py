"""What `study` and `sweep` have in common."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from megatron_polygrpo.base.errors import RunError, require
from megatron_polygrpo.base.printing import print_as_utf8
from megatron_polygrpo.commands._evaluating import present

if TYPE_CHECKING:
    from megatron_polygrpo.analysis.study import Planned, Study


def add_options(parser: ArgumentParser, seeds: int) -> None:
    parser.add_argument(
        "--seeds", type=int, default=seeds, help="how many, counting from run.seed (default: %(default)s)"
    )
    parser.add_argument("--slurm", action="store_true", help="submit the unfinished runs as a job array")
    parser.add_argument("--dry-run", action="store_true", help="with --slurm: print the sbatch script, and no more")
    parser.add_argument(
        "--allow-unlike", action="store_true", help="give tables of runs that no longer match, marked so"
    )


def carry_out(study: Study, planned: Planned, args: Namespace) -> None:
    """Trains or submits what is unfinished. With nothing left, it gives the tables."""
    from megatron_polygrpo.analysis.study import STUDY
    from megatron_polygrpo.evaluation.folder import claim_output
    from megatron_polygrpo.launch.slurm import submit_runs
    from megatron_polygrpo.launch.study_runs import AFTERWARDS, check_ahead, run_here

    require(args.slurm or not args.dry_run, "--dry-run goes with --slurm.")
    configs = [planned[run] for run in study.unfinished()]
    for config in configs if args.slurm else ():
        config.cluster.mounts.append(str(study.folder.absolute()))
    if args.dry_run and configs:
        print_as_utf8()
        print(submit_runs(configs, study.folder, AFTERWARDS, dry_run=True).rstrip())
        return
    if configs:
        check_ahead(configs)
    with claim_output(study.folder, STUDY):
        if args.slurm and configs:
            job = submit_runs(configs, study.folder, AFTERWARDS, when_clear=study.save)
            print(f"Submitted {len(configs)} runs as job {job}. Once it has ended, this command prints the tables.")
            return
        study.save()
        failed = run_here(configs, past_failures=bool(study.swept))  # a grid is expected to have bad points

    from megatron_polygrpo.analysis.study_table import study_tables

    if not failed or study.has_a_finished_arm():
        present(study_tables(study, args.allow_unlike), study.folder / "tables")
    if failed:
        raise RunError(
            f"{failed} of the sweep's {len(study.runs())} runs failed. "
            f"`polygrpo status {study.folder}` gives the causes, and the same command tries them again."
        )
