"""What the commands that evaluate have in common."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_polygrpo.base.printing import print_as_utf8
from megatron_polygrpo.config.settings import Config

if TYPE_CHECKING:
    from megatron_polygrpo.evaluation.tables import Table


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face folder or id, a run, a checkpoint or a URL")
    parser.add_argument("extras", nargs="*", metavar="key=value", help="settings such as eval.limit=50, or configs")
    parser.add_argument("--out", type=Path, help="the folder for the responses; unset, one in the run or in runs/")
    parser.add_argument("--lens", action="store_true", help="also record which script each layer predicts")


def check_settings(extras: Sequence[str]) -> None:
    """Refuses a mistyped setting at once; torch and the model take seconds to load."""
    from megatron_polygrpo.config.reading import apply_overrides

    apply_overrides(Config(), extras)


def present(tables: Sequence[Table], folder: Path | None, quietly: bool = False) -> None:
    from megatron_polygrpo.evaluation.tables import print_tables, save_tables

    if folder:
        save_tables(tables, folder)
    print_as_utf8()
    if not quietly:
        print_tables(tables)
