"""Evaluation during training, on the run's own samplers."""

import logging
from collections.abc import Sequence
from pathlib import Path

from megatron_polygrpo.base.files import staged_folder
from megatron_polygrpo.base.records import Problem
from megatron_polygrpo.base.run_folder import RunFolder, step_name
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.data.prompter import Prompter
from megatron_polygrpo.evaluation.benchmarks import load_benchmarks, overlap
from megatron_polygrpo.evaluation.evaluator import Evaluator, free_responses
from megatron_polygrpo.evaluation.scores import Scores
from megatron_polygrpo.models.locate import Model
from megatron_polygrpo.rollout.sampler import Sampler

log = logging.getLogger(__name__)


class PeriodicEvaluation:
    """Scores the weights that a run's samplers hold."""

    def __init__(
        self,
        config: Config,
        model: Model,
        prompter: Prompter,
        problems: Sequence[Problem],
    ) -> None:
        self.run = Path(config.run.dir)
        items = load_benchmarks(config.eval)
        self.evaluator = Evaluator(config, items, free_responses(config.eval), prompter)
        self.evaluator.check_fit(
            min(model.arch.max_positions, config.rollout.max_prompt_tokens + config.eval.max_new_tokens + 2),
            "Raise rollout.max_prompt_tokens, or lower eval.max_new_tokens where the model's context is full.",
        )
        self.overlap = overlap(items, problems)
        for name, numbers in self.overlap.items():
            if numbers:
                log.warning("%d problems of %s are among the training questions.", len(numbers), name)

    def __call__(self, sampler: Sampler, step: int) -> dict[str, float]:
        """Metrics are named as eval/mgsm/strict/de and eval/mgsm/lenient/all."""
        folder = RunFolder(self.run).periodic / step_name(step)
        description = {"kind": "eval", "model": f"{self.run} at step {step}", "overlap": self.overlap}
        with staged_folder(folder) as staged:
            self.evaluator.score_step(staged, description, sampler)
        return {f"eval/{name}": value for name, value in Scores(folder).metrics().items()}
