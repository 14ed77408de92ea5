"""What the commands that evaluate have in common."""

import re
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_polygrpo.base.printing import print_as_utf8
from megatron_polygrpo.config.settings import Config

if TYPE_CHECKING:
    from megatron_polygrpo.evaluation.asking import Asking
    from megatron_polygrpo.evaluation.tables import Table


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a Hugging Face folder or id, a run, a checkpoint, an SGLang server's URL, "
        "or an OpenAI-compatible endpoint's, such as http://localhost:8000/v1",
    )
    parser.add_argument("extras", nargs="*", metavar="key=value", help="settings such as eval.limit=50, or configs")
    parser.add_argument("--out", type=Path, help="the folder for the responses; unset, one in the run or in runs/")
    parser.add_argument("--lens", action="store_true", help="also record which script each layer predicts")


def check_settings(extras: Sequence[str]) -> None:
    """Refuses a mistyped setting at once; torch and the model take seconds to load."""
    from megatron_polygrpo.config.reading import apply_overrides

    apply_overrides(Config(), extras)


def open_evaluation(model: str, extras: Sequence[str], one_benchmark: bool = False) -> Asking:
    """A URL is an OpenAI-compatible endpoint's if it has a version, as in /v1, or if the model's name is given."""
    from megatron_polygrpo.config.reading import apply_overrides

    given = apply_overrides(Config(), extras)  # a mistyped setting is refused before torch is loaded
    if model.startswith(("http://", "https://")) and (given.eval.served_model or re.search(r"[^/]/v\d", model)):
        from megatron_polygrpo.evaluation.over_endpoint import EndpointEvaluation

        return EndpointEvaluation(model, extras)

    from megatron_polygrpo.evaluation.standalone import Evaluation
    from megatron_polygrpo.evaluation.target import find_run, run_settings

    defaults = run_settings(find_run(model))
    if one_benchmark:
        defaults.eval.benchmarks = _one_benchmark(defaults.eval.benchmarks)
    return Evaluation(model, defaults, extras)


def _one_benchmark(entries: list[str]) -> list[str]:
    """Of a run's benchmarks, MGSM as in the paper, or else the first. Several entries may make up one."""
    names = [entry.partition("=")[0] for entry in entries]
    chosen = "mgsm" if "mgsm" in names else names[0]
    return [entry for entry, name in zip(entries, names, strict=True) if name == chosen]


def present(tables: Sequence[Table], folder: Path | None, quietly: bool = False) -> None:
    from megatron_polygrpo.evaluation.tables import print_tables, save_tables

    if folder:
        save_tables(tables, folder)
    print_as_utf8()
    if not quietly:
        print_tables(tables)
