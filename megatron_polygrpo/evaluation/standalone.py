"""Runs `polygrpo eval` and `polygrpo think`: every check, then the sampling, then the lens."""

from collections.abc import Sequence
from pathlib import Path

from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.progress import note_saved_work
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.data.prompter import Prompter
from megatron_polygrpo.distributed.signals import catch_stop_signals
from megatron_polygrpo.evaluation.asking import Asking
from megatron_polygrpo.evaluation.evaluator import Evaluator
from megatron_polygrpo.evaluation.folder import RECORD, claim_output
from megatron_polygrpo.evaluation.lens import save_lens
from megatron_polygrpo.evaluation.target import default_folder, find_target
from megatron_polygrpo.rollout.recovery import Recovery
from megatron_polygrpo.rollout.sampler import Sampler
from megatron_polygrpo.rollout.standalone import in_hf_form, open_sampler


class Evaluation(Asking):
    """A model that is asked in token ids: one on this machine, or an SGLang server's."""

    prompter: Prompter

    def __init__(self, name: str, defaults: Config, overrides: Sequence[str] = ()) -> None:
        self.name = name
        self.target, config = find_target(name, defaults, overrides)
        super().__init__(config, self.target.context)
        model = self.target.model
        self.prompter = Prompter(model.tokenizer_folder, config.prompt, model.arch.vocab, model.config_folder)

    def run(self, evaluator: Evaluator, kind: str, folder: Path | None, lens: bool = False) -> Path:
        config = self.config
        target = self.target
        require(not (lens and config.rollout.urls), "--lens needs the model's weights, and not a server.")
        folder = (folder or default_folder(self.name, target, kind, config.eval)).expanduser()
        config.run.dir = str(folder)
        description = {"kind": kind, "model": target.label(self.name)}
        with claim_output(folder, RECORD):
            requests = self._begin(evaluator, folder, description, target.identity_in(folder))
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
