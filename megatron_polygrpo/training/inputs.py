"""Loads and checks all that a run starts from, before any GPU is touched."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.records import Problem
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.base.token_masks import TokenMasks
from megatron_polygrpo.config.settings import Config, DataConfig
from megatron_polygrpo.data.problems import fingerprint as problems_fingerprint
from megatron_polygrpo.data.problems import load_problems
from megatron_polygrpo.data.prompt_source import PromptSource
from megatron_polygrpo.data.prompter import Prompter
from megatron_polygrpo.data.validation import split_problems, validation_fingerprint, validation_share
from megatron_polygrpo.data.worked import WorkedResponses
from megatron_polygrpo.evaluation.periodic import PeriodicEvaluation
from megatron_polygrpo.evaluation.validation import Validation, link_best, validated_questions
from megatron_polygrpo.grading import custom
from megatron_polygrpo.grading.rewards import RewardFunction
from megatron_polygrpo.models.architecture import prompt_limit
from megatron_polygrpo.models.locate import Model, read_side_files
from megatron_polygrpo.models.sources import as_fingerprinted, fingerprint, models_read, weights_checksum
from megatron_polygrpo.training.resuming import find_resume_point
from megatron_polygrpo.training.run_record import (
    allowed_changes,
    find_model,
    read_upgraded_record,
    refuse_relabelling,
    write_record,
)

log = logging.getLogger(__name__)

WEIGHTS = "model.path's checksum"


class Start(NamedTuple):
    """What every rank needs to know."""

    model: Model  # the original, which stays the KL's reference
    side_files: dict[Path, bytes]  # its config and tokenizer, read now since its folder may move
    checkpoints: list[Path]  # to resume from, the best first
    done: int  # unless the first of them turns out to be damaged
    steps: int
    finished: bool  # trained and exported
    fingerprint: str  # the original's
    checksum: str  # of all its weights
    masks: TokenMasks | None = None  # of method.script_constrained


@dataclass
class Inputs:
    """What the driver holds."""

    start: Start
    prompt_source: PromptSource
    prompter: Prompter
    reward_function: RewardFunction
    evaluation: PeriodicEvaluation | None
    validation: Validation | None
    advantages: custom.Hook | None
    worked: WorkedResponses | None


def prepare_inputs(config: Config) -> Inputs:
    """The caller has claimed the run's folder. Cheap checks come before long downloads."""
    find_model(config, weights=False)
    require(not config.run.wandb or bool(find_spec("wandb")), "run.wandb needs its client. Run: pip install wandb")
    reward_function = RewardFunction(config.reward, config.rollout.max_new_tokens)
    entry = config.method.advantages
    advantages = custom.Hook("method.advantages", entry, config.reward.timeout_seconds) if entry else None
    hooks = {
        "reward.custom": reward_function.custom,
        "reward.group": reward_function.of_groups,
        "method.advantages": [advantages] if advantages else [],
    }
    problems = load_problems(config.data, bool(config.hooks), config.method.is_supervised)
    custom.check_question_languages([hook for named in hooks.values() for hook in named], problems)
    began_with = RunFolder(config.run.dir).read_record().get("fingerprints", {})
    model = find_model(config, weights=True)
    if began_with and model.is_checkpoint:
        model = as_fingerprinted(model, began_with["model.path"]) or model
    require(
        not any(each.folder.resolve().is_relative_to(Path(config.run.dir).resolve()) for each in models_read(model)),
        "model.path is inside run.dir, where the run would replace it. Set another run.dir.",
    )
    prompter = Prompter(model.tokenizer_folder, config.prompt, model.arch.vocab, model.config_folder)
    limit = prompt_limit(config, model.arch)
    prompt_source, held_out = _split_as_begun(config, problems, prompter, limit, began_with.get("data.train"))
    reward_function.check_languages(prompt_source.languages)
    _check_same_prompts_fit(config, prompt_source, model)
    if config.method.script_constrained:
        prompter.constrain(prompt_source.languages)
    evaluation = PeriodicEvaluation(config, model, prompter, prompt_source.problems) if config.eval.every else None
    validation = Validation(config, held_out, prompter, limit) if held_out else None
    fingerprints = {
        "model.path": fingerprint(model, as_stored=True),
        "model.path's tokenizer": prompter.fingerprint(),
        WEIGHTS: weights_checksum(model),
        **{setting: custom.fingerprint(named) for setting, named in hooks.items()},
        "data.validation": validation_fingerprint(held_out, config.data),
        "data.train": prompt_source.fingerprint(),
        "data.validation's share": problems_fingerprint(held_out),
    }
    worked = None
    if config.method.is_supervised:
        worked = WorkedResponses(prompter, prompt_source.problems, config.rollout.max_new_tokens)
        fingerprints["data.response_column"] = worked.fingerprint()
    start = _begin(config, model, prompt_source.steps, fingerprints)._replace(masks=prompter.masks)
    if start.masks:
        start.masks.save(RunFolder(config.run.dir).masks)
    log.info("Training on %s problems.", f"{len(prompt_source.usable):,}")
    if validation:
        log.info("Validating on %d.", len(validation.problems))
    return Inputs(start, prompt_source, prompter, reward_function, evaluation, validation, advantages, worked)


def _begin(config: Config, model: Model, steps: int, fingerprints: dict[str, str]) -> Start:
    """Decides where the run goes on from, and records this command once nothing can refuse it."""
    run = RunFolder(Path(config.run.dir).absolute())
    record = read_upgraded_record(run, config.reward.custom, fingerprints["reward.custom"])
    point = find_resume_point(run, steps, config.train.max_skipped_steps)
    changes = allowed_changes(config, record, fingerprints)
    if point.done == steps:
        refuse_relabelling(config, record, steps, changes)
    if changes:
        record["changes"] = [*record.get("changes", []), *changes]
    record |= {"revision": model.revision, "fingerprints": fingerprints}
    write_record(config, record, finished_at=steps if point.finished else None)
    link_best(run)
    return Start(
        model=model,
        side_files=read_side_files(model),
        checkpoints=point.checkpoints,
        done=point.done,
        steps=steps,
        finished=point.finished,
        fingerprint=fingerprints["model.path"],
        checksum=fingerprints[WEIGHTS],
    )


def _split_as_begun(
    config: Config, problems: Sequence[Problem], prompter: Prompter, limit: int, began_with: str | None
) -> tuple[PromptSource, Sequence[Problem]]:
    """A run keeps the held-out problems that it began with, however a later release would split them."""
    run = RunFolder(config.run.dir)
    tried: list[tuple[PromptSource, Sequence[Problem]]] = []
    for training, held_out in _splits(problems, config.data, validated_questions(run) if began_with else set()):
        source = PromptSource(config, training, prompter, limit)
        if not began_with or source.fingerprint() == began_with:
            if tried:
                log.info("The run goes on with the %s training problems that it began with.", f"{len(training):,}")
            return source, held_out
        tried.append((source, held_out))
    return tried[0]


def _splits(
    problems: Sequence[Problem], data: DataConfig, validated: set[tuple[str, str | None]]
) -> Iterator[tuple[Sequence[Problem], Sequence[Problem]]]:
    is_share = validation_share(data) is not None
    if is_share and (held := [problem for problem in problems if (problem.question, problem.language) in validated]):
        yield [problem for problem in problems if (problem.question, problem.language) not in validated], held
    training, held_out = split_problems(problems, data)
    yield training, held_out
    if not is_share and len(training) < len(problems):  # format 2 left nothing out for a validation file
        yield problems, held_out


def _check_same_prompts_fit(config: Config, source: PromptSource, model: Model) -> None:
    """A limit on length decides which problems are used, so changing it could pass for changing the data."""
    record = RunFolder(config.run.dir).read_record()
    if not record or record["fingerprints"]["data.train"] == source.fingerprint():
        return
    limits = {name: record["settings"][f"rollout.{name}"] for name in ("max_prompt_tokens", "max_new_tokens")}
    for name, old in limits.items():
        if old != (new := getattr(config.rollout, name)):
            limit = prompt_limit(replace(config, rollout=replace(config.rollout, **limits)), model.arch)
            require(
                source.fingerprint(limit) != record["fingerprints"]["data.train"],
                f"rollout.{name} was {old} when this run began, and at {new} other questions fit. "
                "Put it back to continue the run, or set another run.dir.",
            )
