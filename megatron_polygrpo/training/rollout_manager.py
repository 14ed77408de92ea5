"""Feeds the learner from the samplers, keeps their weights current, and replaces those that fail."""

import secrets
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol, cast

from megatron_polygrpo.base.errors import RunError, Stopped
from megatron_polygrpo.base.records import Chunk, Group
from megatron_polygrpo.base.stopwatch import Stopwatch
from megatron_polygrpo.config.resolve import colocated, gpu_bytes
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.distributed.ranks import Ranks
from megatron_polygrpo.learner.offload import release_gpu_memory
from megatron_polygrpo.learner.state import LearnerState
from megatron_polygrpo.planning.memory import offloaded
from megatron_polygrpo.rollout.embedded import EmbeddedSampler
from megatron_polygrpo.rollout.generator import RolloutGenerator
from megatron_polygrpo.rollout.recovery import Recovery
from megatron_polygrpo.rollout.sampler import Sampler
from megatron_polygrpo.rollout.servers import ServerPool
from megatron_polygrpo.training.inputs import Inputs
from megatron_polygrpo.training.weight_sync import PROBE, WeightSync


class Generator(Protocol):
    """Where a step's samples come from. RolloutGenerator says what each call does."""

    state: dict[str, Any]

    def next_chunk(self, step: int) -> Chunk: ...

    def take_groups(self) -> tuple[list[Group], dict[str, float]]: ...

    def finish_sampling(self) -> None: ...

    def repeat_lost_requests(self) -> None: ...


class RolloutManager:
    """Every rank makes the same calls. The samplers, the prompts and the grading are on rank 0."""

    def __init__(self, config: Config, inputs: Inputs | None, host: str, ranks: Ranks, watch: Stopwatch) -> None:
        """Only rank 0 has `inputs`. Returns once the samplers are up, and have left the learner room to load."""
        self.config = config
        self.inputs = cast(Inputs, inputs)
        self.ranks = ranks
        self.watch = watch
        if config.needs_sampler:
            self.sampler = ranks.make_on_rank_0(self._open_sampler, host)
        if colocated(config):
            ranks.on_rank_0(lambda: self.sampler.sleep())
        self.run_id = secrets.token_hex(4)  # an attached server may hold another run's step of the same number
        self.recovery = Recovery(config.rollout.max_restarts, self._verify, ranks.on_rank_0)
        self.failure: Exception | None = None

    def start(self, learner: LearnerState, step: int, prompt_state: dict[str, Any] | None) -> None:
        """Gives the samplers the weights after `step`, and verifies that they arrive."""
        self.learner = learner
        self.version = f"{self.run_id}-step-{step}"
        # Format 1 has no such state. It drew one batch of questions a step.
        self.generator = self.ranks.make_on_rank_0(self._open_generator, prompt_state or {"batches": step})
        probe = self.ranks.on_rank_0(lambda: self.inputs.prompter.tokenizer.encode(PROBE, add_special_tokens=False))
        self.weight_sync = WeightSync(learner, self.sampler, self.ranks, probe)
        self.offloaded = offloaded(self.config, learner.learner.arch, gpu_bytes(self.config.run.device))
        if colocated(self.config):
            learner.sleep(self.offloaded)
        self.recovery.is_repaired = False  # new samplers are checked as replacements are
        self.recovery.run(lambda: None)

    def sample(self, step: int) -> Iterator[Chunk]:
        """The step's samples: in chunks as they finish where the learner has its own GPUs, and else all at once."""
        last = False
        while not last:
            with self.watch.phase("sample"):
                chunk = self._on_rank_0_despite_losses(lambda: self.generator.next_chunk(step))
                if colocated(self.config):
                    self._on_rank_0_despite_losses(lambda: self.sampler.sleep())
                    self.learner.wake()
            yield chunk
            last = chunk.last

    def sync_weights(self, step: int) -> dict[str, float]:
        """Returns its metrics. A failure is raised by `check`, so that the step can first be logged and saved."""
        try:
            with self.watch.phase("sample"):
                self._on_rank_0_despite_losses(lambda: self.generator.finish_sampling())
            self.version = f"{self.run_id}-step-{step}"
            self.recovery.note_progress()
            with self.watch.phase("publish"):
                if colocated(self.config):
                    self.learner.sleep(self.offloaded)
                return {"publish/bytes": self.recovery.run(partial(self.weight_sync.publish, self.version))}
        except (RunError, Stopped) as error:
            self.failure = error
            return {}

    def check(self) -> None:
        if self.failure:
            raise self.failure

    def take_groups(self) -> tuple[list[Group], dict[str, float]]:
        """The step's graded groups, and the metrics of sampling them. Other ranks than 0 get none."""
        return self.generator.take_groups() if self.ranks.is_driver else ([], {})

    def prompt_state(self) -> dict[str, Any]:
        """What later steps' questions depend on, as of the last step sampled. Other ranks than 0 get none."""
        return self.generator.state if self.ranks.is_driver else {}

    def evaluate(self, step: int, held_out: bool = False) -> dict[str, float]:
        """Scores the weights after `step`, which the samplers hold: on the benchmarks, or on the held-out problems."""
        with self.watch.phase("evaluate"):
            return self._on_rank_0_despite_losses(partial(self._evaluate, step, held_out))

    def _evaluate(self, step: int, held_out: bool) -> dict[str, float]:
        score = self.inputs.validation if held_out else self.inputs.evaluation
        assert score
        return score(self.sampler, step)

    def _open_sampler(self, host: str) -> Sampler:
        model, prompter = self.inputs.start.model, self.inputs.prompter
        if self.config.rollout.backend == "sglang":
            return ServerPool(self.config, prompter.stop_ids, host, model.arch.family, prompter.stop_strings)
        return EmbeddedSampler(self.config, model.config_folder, prompter.stop_ids, prompter.stop_strings)

    def _open_generator(self, state: dict[str, Any]) -> Generator:
        inputs = self.inputs
        return RolloutGenerator(
            self.config, inputs.prompt_source, inputs.reward_function, self.sampler, state, inputs.advantages
        )

    def _verify(self) -> None:
        """Samplers that are new, at start-up or after a loss, must show that weights reach them."""
        self.ranks.each(release_gpu_memory)
        self.ranks.on_rank_0(lambda: self.sampler.recover())
        self.weight_sync.verify_weight_sync(self.version)
        self.ranks.each(release_gpu_memory)
        self.ranks.on_rank_0(lambda: self.generator.repeat_lost_requests())

    def _on_rank_0_despite_losses[T](self, action: Callable[[], T]) -> T:
        return self.recovery.run(partial(self.ranks.on_rank_0, action))
