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
from megatron_polygrpo.distributed.processes import run_polygrpo
from megatron_polygrpo.distributed.signals import catch_stop_signals
from megatron_polygrpo.models.architecture import check_layout
from megatron_polygrpo.models.locate import locate_model

log = logging.getLogger(__name__)

AFTERWARDS = ("study", "--evaluate")
BAD_INPUT = 2  # a command's exit status


def check_ahead(configs: Sequence[Config]) -> None:
    """What would otherwise fail only after a run has trained. It also fetches the benchmarks, for offline nodes."""
    from megatron_polygrpo.data.prompter import Prompter
    from megatron_polygrpo.evaluation.benchmarks import load_benchmarks
    from megatron_polygrpo.evaluation.evaluator import Evaluator, free_responses
    from megatron_polygrpo.grading.rewards import RewardFunction

    items = load_benchmarks(configs[0].eval)
    named = {repr(config.model): config.model for config in configs}
    models = {name: locate_model(model.path, model.revision) for name, model in named.items()}
    for config in configs:
        check_layout(config, models[repr(config.model)].arch)
    asking = {
        repr((each.model, each.method.languages, each.method.constrained, each.prompt, each.reward, each.eval)): each
        for each in configs
    }
    for config in asking.values():
        model = models[repr(config.model)]
        reward_function = RewardFunction(config.reward)
        prompter = Prompter(model.tokenizer_folder, config.prompt, model.arch.vocab, model.config_folder)
        Evaluator(config, items, free_responses(config.eval), prompter).check_fit(model.arch.max_positions)
        asked = [language_tag(name) for name in config.method.languages if name != OWN_LANGUAGE]
        if config.method.constrained:
            reward_function.check_languages(asked)
            prompter.prompts("", [None, *asked], range(len(asked) + 1))


def run_here(configs: Sequence[Config], past_failures: bool = False) -> int:
    """One after another. Returns how many failed. Bad input always stops it, since the next run would share that."""
    catch_stop_signals()
    failed = 0
    for number, config in enumerate(configs, 1):
        log.info("Run %d of the %d still to finish: %s", number, len(configs), config.run.dir)
        status = run_polygrpo(["train", "defaults", *as_overrides(config)])
        status = status or run_polygrpo([*AFTERWARDS, str(Path(config.run.dir).absolute())])
        if status and (status == BAD_INPUT or not past_failures):
            raise RunError(f"It stopped at {config.run.dir}, for the reason above. The same command resumes.")
        failed += bool(status)
    return failed


def evaluate_run(run: Path) -> None:
    _evaluate(str(run), run, [], None)


def evaluate_base(run: Path, folder: Path) -> None:
    """The run's starting model, asked as the run's own model is."""
    record = read_json(RunFolder(run).record)
    _evaluate(record["settings"]["model.path"], run, [f"model.revision={record['revision'] or 'null'}"], folder)


def _evaluate(model: str, run: Path, overrides: list[str], folder: Path | None) -> None:
    from megatron_polygrpo.evaluation.standalone import Evaluation
    from megatron_polygrpo.evaluation.target import run_settings

    evaluation = Evaluation(model, run_settings(run), overrides)
    evaluation.run(evaluation.benchmarks(), "eval", folder)
