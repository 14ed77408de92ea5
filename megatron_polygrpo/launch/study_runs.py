"""Trains and evaluates a study's runs."""

import logging
from collections.abc import Sequence
from pathlib import Path

from megatron_polygrpo.base.errors import RunError
from megatron_polygrpo.base.files import read_json
from megatron_polygrpo.base.languages import OWN_LANGUAGE, language_tag
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.config.reading import as_overrides
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.data.prompter import Prompter
from megatron_polygrpo.distributed.processes import run_polygrpo
from megatron_polygrpo.distributed.signals import catch_stop_signals
from megatron_polygrpo.evaluation.benchmarks import load_benchmarks
from megatron_polygrpo.evaluation.evaluator import Evaluator, free_responses
from megatron_polygrpo.grading.rewards import RewardFunction
from megatron_polygrpo.models.locate import locate_model

log = logging.getLogger(__name__)

AFTERWARDS = ("study", "--evaluate")


def check_ahead(configs: Sequence[Config]) -> None:
    """What would otherwise fail only after a run has trained. It also fetches the benchmarks, for offline nodes."""
    items = load_benchmarks(configs[0].eval)
    model = locate_model(configs[0].model.path, configs[0].model.revision)
    for config in {repr((each.method, each.prompt, each.reward)): each for each in configs}.values():  # each arm
        reward_function = RewardFunction(config.reward)
        prompter = Prompter(model.folder, config.prompt, model.arch.vocab)
        Evaluator(config, items, free_responses(config.eval), prompter).check_fit(model.arch.max_positions)
        asked = [language_tag(name) for name in config.method.languages if name != OWN_LANGUAGE]
        if config.method.constrained:
            reward_function.check_languages(asked)
            prompter.prompts("", [None, *asked], range(len(asked) + 1))


def run_here(configs: Sequence[Config]) -> None:
    catch_stop_signals()
    for number, config in enumerate(configs, 1):
        log.info("Run %d of the %d still to finish: %s", number, len(configs), config.run.dir)
        _polygrpo(config.run.dir, "train", "defaults", *as_overrides(config))
        _polygrpo(config.run.dir, *AFTERWARDS, str(Path(config.run.dir).absolute()))


def evaluate_run(run: Path, base: Path | None) -> None:
    """With `base`, the run's starting model is evaluated too, into that folder."""
    from megatron_polygrpo.evaluation.standalone import Evaluation
    from megatron_polygrpo.evaluation.target import run_settings

    targets: list[tuple[str, list[str], Path | None]] = [(str(run), [], None)]
    if base:
        record = read_json(RunFolder(run).record)
        revision = f"model.revision={record['revision'] or 'null'}"
        targets.append((record["settings"]["model.path"], [revision], base))
    for name, overrides, folder in targets:
        evaluation = Evaluation(name, run_settings(run), overrides)
        evaluation.run(evaluation.benchmarks(), "eval", folder)


def _polygrpo(run: str, *arguments: str) -> None:
    if run_polygrpo(arguments):
        raise RunError(f"The study stopped at {run}, for the reason above. The same command resumes.")
