"""Train and evaluate a grid over any settings, and give one table. The same command resumes."""

from argparse import ArgumentParser, Namespace

from megatron_polygrpo.commands._arguments import add_config
from megatron_polygrpo.commands._studying import add_options, carry_out


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser, "key=a,b", "a setting with several values is swept; others, and configs, hold for every run")
    add_options(parser, seeds=1)
    parser.epilog = "Example: polygrpo sweep qwen2.5-7b cluster.yaml train.lr=1e-6,3e-6 method.beta=0,0.001 --slurm"


def run(args: Namespace) -> None:
    from megatron_polygrpo.analysis.sweep import plan_sweep

    carry_out(*plan_sweep(args.config, args.extras, args.seeds), args)
