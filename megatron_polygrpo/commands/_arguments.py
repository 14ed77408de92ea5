"""Arguments that several commands take."""

from argparse import ArgumentParser, Namespace

from megatron_polygrpo.config.settings import Config

OVERRIDES = "overrides, or further configs; the last wins"


def add_config(parser: ArgumentParser, shown_as: str = "key=value", meaning: str = OVERRIDES) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, or a shipped recipe such as quickstart")
    parser.add_argument("extras", nargs="*", metavar=shown_as, help=meaning)


def read_config(args: Namespace) -> Config:
    from megatron_polygrpo.config.reading import load_config

    return load_config(args.config, args.extras)
