"""Runs `polygrpo eval` and `polygrpo think`: every check, then the sampling, then the lens."""

import logging
from collections.abc import Sequence
from pathlib import Path

from megatron_polygrpo.base.errors import UserError, require
from megatron_polygrpo.base.languages import language_tag
from megatron_polygrpo.base.progress import note_saved_work
from megatron_polygrpo.config.prompt_checks import check_asks_for_language
from megatron_polygrpo.config.settings import Config, DataConfig
from megatron_polygrpo.data.problems import load_problems
from megatron_polygrpo.data.prompter import Prompter
from megatron_polygrpo.distributed.signals import catch_stop_signals
from megatron_polygrpo.evaluation.benchmarks import Item, load_benchmarks, overlap
from megatron_polygrpo.evaluation.evaluator import Condition, Evaluator, free_responses
from megatron_polygrpo.evaluation.folder import RECORD, claim_output
from megatron_polygrpo.evaluation.lens import save_lens
from megatron_polygrpo.evaluation.target import default_folder, find_target
from megatron_polygrpo.rollout.recovery import Recovery
from megatron_polygrpo.rollout.sampler import Sampler
from megatron_polygrpo.rollout.standalone import in_hf_form, open_sampler

log = logging.getLogger(__name__)


class Evaluation:
    """A model that is not being trained, with the benchmarks to put to it."""

    def __init__(self, name: str, defaults: Config, overrides: Sequence[str] = ()) -> None:
        self.name = name
        self.target, self.config = find_target(name, defaults, overrides)
        self.items = load_benchmarks(self.config.eval)
        model = self.target.model
        self.prompter = Prompter(model.folder, self.config.prompt, model.arch.vocab)

    def benchmarks(self) -> Evaluator:
        return self._evaluator(free_responses(self.config.eval))

    def thinking(self, names: Sequence[str], pass_at_k: bool) -> Evaluator:
        """Responses are in English and in `names`, or else in the questions' languages."""
        config = self.config
        items = self.items
        require(len({item.benchmark for item in items}) == 1, "think takes one benchmark. Set eval.benchmarks.")
        require(max(item.number for item in items) > 0, "think needs at least 2 problems, to halve them.")
        check_asks_for_language(config.prompt)
        codes = map(language_tag, names or [str(item.problem.language) for item in items])
        languages: list[str | None] = [*sorted({"en", *codes})]
        conditions = [Condition("matrix", [*languages, None] * config.eval.samples, config.eval.temperature)]
        if pass_at_k:  # greedy English would repeat itself, so both sides are sampled as in training
            conditions.append(Condition("languages", languages, config.rollout.temperature))
            conditions.append(Condition("english", ["en"] * len(languages), config.rollout.temperature))
        return self._evaluator(conditions)

    def run(self, evaluator: Evaluator, kind: str, folder: Path | None, lens: bool = False) -> Path:
        config = self.config
        target = self.target
        require(not (lens and config.rollout.urls), "--lens needs the model's weights, and not a server.")
        folder = (folder or default_folder(self.name, target, kind)).expanduser()
        config.run.dir = str(folder)
        description = {
            "kind": kind,
            "model": target.label(self.name),
            "overlap": _training_overlap(config.data, self.items),
        }
        with claim_output(folder, RECORD):
            requests = evaluator.begin(folder, description, target.identity_in(folder))
            log.info("%s questions to ask of %s. The responses are in %s.", f"{len(requests):,}", self.name, folder)
            if not requests:
                evaluator.finish(folder)
            if requests or lens:
                with in_hf_form(target.model, folder) as model:
                    if requests:
                        catch_stop_signals()
                        with open_sampler(config, model, self.prompter.stop_ids, self.prompter.stop_strings) as sampler:
                            _answer_despite_losses(evaluator, folder, sampler)
                        del sampler  # the lens needs its memory
                        evaluator.finish(folder)
                    if lens:
                        save_lens(model, self.prompter, folder, config.train.dtype, config.run.device)
        return folder

    def _evaluator(self, conditions: Sequence[Condition]) -> Evaluator:
        evaluator = Evaluator(self.config, self.items, conditions, self.prompter)
        evaluator.check_fit(self.target.context)
        return evaluator


def _answer_despite_losses(evaluator: Evaluator, folder: Path, sampler: Sampler) -> None:
    """A replaced server loads the weights itself. Only losses with no progress in between count against the limit."""
    recovery = Recovery(evaluator.config.rollout.max_restarts, sampler.recover)

    def answer_the_rest() -> None:
        requests = evaluator.unanswered(folder)
        try:
            evaluator.answer(folder, requests, sampler)
        finally:
            if len(evaluator.unanswered(folder)) < len(requests):
                recovery.note_progress()
                note_saved_work()

    recovery.run(answer_the_rest)


def _training_overlap(data: DataConfig, items: Sequence[Item]) -> dict[str, list[int]] | None:
    try:
        return overlap(items, load_problems(data)) if data.train else None
    except UserError as error:  # a model often travels without its data
        log.warning("Overlap with the training questions is not checked: %s", error)
        return None
