"""Train in a Slurm job that saves, requeues and resumes by itself."""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

from megatron_polygrpo.base.printing import print_as_utf8
from megatron_polygrpo.commands._arguments import add_config
from megatron_polygrpo.commands._planning import add_layout_options, with_layout

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    add_layout_options(parser)
    parser.add_argument("--dry-run", action="store_true", help="print the sbatch script; write and submit nothing")


def run(args: Namespace) -> None:
    from megatron_polygrpo.launch.slurm import submit_runs

    config, proposal = with_layout(args)
    if proposal:
        log.info("The layout for %d GPUs: %s", args.gpus, " ".join(proposal))
    folder = Path(config.run.dir)
    result = submit_runs([config], folder, dry_run=args.dry_run)
    print_as_utf8()
    print(result.rstrip() if args.dry_run else f"Submitted job {result}. Its log is {folder / f'slurm-{result}.log'}")
