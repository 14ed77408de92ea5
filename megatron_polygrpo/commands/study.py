"""Train and evaluate polyGRPO and matched controls over several seeds. The same command resumes."""

from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path

from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.commands._arguments import add_config
from megatron_polygrpo.commands._evaluating import check_settings, present


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--arms",
        default="polygrpo,grpo-english",
        help="variants' names or YAML files, with commas; the first is tested against the rest (default: %(default)s)",
    )
    parser.add_argument("--seeds", type=int, default=3, help="how many, counting from run.seed (default: %(default)s)")
    parser.add_argument("--slurm", action="store_true", help="submit the unfinished runs as a job array")
    parser.add_argument("--dry-run", action="store_true", help="with --slurm: print the sbatch script, and no more")
    parser.add_argument("--evaluate", action="store_true", help="CONFIG is a study's trained run: only evaluate it")
    parser.add_argument(
        "--allow-unlike", action="store_true", help="give tables of runs that no longer match, marked so"
    )


def run(args: Namespace) -> None:
    check_settings(args.extras if args.evaluate else [args.config, *args.extras])

    from filelock import FileLock

    from megatron_polygrpo.analysis.likeness import Unlike
    from megatron_polygrpo.analysis.study import BASE, STUDY, Study, plan_study
    from megatron_polygrpo.analysis.study_table import study_tables
    from megatron_polygrpo.evaluation.folder import claim_output
    from megatron_polygrpo.evaluation.tables import save_tables
    from megatron_polygrpo.launch.slurm import submit_runs
    from megatron_polygrpo.launch.study_runs import AFTERWARDS, check_ahead, evaluate_run, run_here

    require(args.slurm or not args.dry_run, "--dry-run goes with --slurm.")
    if args.evaluate:
        require(not args.extras, "--evaluate takes its settings from the run.")
        trained = Path(args.config).resolve()
        is_of_study = (trained.parent.parent / STUDY).exists() and RunFolder(trained).export.exists()
        require(is_of_study, f"{trained} is not a study's trained run.")
        study = Study(trained.parent.parent)
        evaluate_run(trained, study.folder / BASE if study.base_is_due(trained) else None)
        with FileLock(study.folder / ".table.lock"):  # the array's last job leaves the tables
            if not study.unfinished():
                with suppress(Unlike):  # the run is done; `polygrpo study` says why there are no tables
                    save_tables(study_tables(study), study.folder / "tables")
        return

    study, planned = plan_study(args.config, args.extras, args.arms.split(","), args.seeds)
    configs = [planned[run] for run in study.unfinished()]
    for config in configs if args.slurm else ():
        config.cluster.mounts.append(str(study.folder.absolute()))
    if args.dry_run and configs:
        print(submit_runs(configs, study.folder, AFTERWARDS, dry_run=True).rstrip())
        return
    if configs:
        check_ahead(configs)
    with claim_output(study.folder, STUDY):
        study.save()
        if args.slurm and configs:
            job = submit_runs(configs, study.folder, AFTERWARDS)
            print(f"Submitted {len(configs)} runs as job {job}. Once it has ended, this command prints the tables.")
            return
        run_here(configs)
    present(study_tables(study, args.allow_unlike), study.folder / "tables")
