"""Feeds the loop worked responses in place of sampled ones."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from megatron_polygrpo.algorithm.advantages import group_samples
from megatron_polygrpo.base.records import Chunk, Group
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.learner.state import LearnerState
from megatron_polygrpo.training.inputs import Inputs
from megatron_polygrpo.training.rollout_manager import RolloutManager


class WorkedGenerator:
    """Stands where a RolloutGenerator would. Responses are graded only for the metrics."""

    def __init__(self, config: Config, inputs: Inputs, state: dict[str, Any]) -> None:
        self.config = config
        self.inputs = inputs
        inputs.prompt_source.load_state_dict(state)
        self.state = inputs.prompt_source.state_dict()
        self.groups: list[Group] = []
        self.worker = ThreadPoolExecutor(1, "worked")
        self.upcoming = self.worker.submit(self._next_groups)

    def next_chunk(self, step: int) -> Chunk:
        self.groups = self.upcoming.result()
        self.state = self.inputs.prompt_source.state_dict()
        self.upcoming = self.worker.submit(self._next_groups)  # made while the learner works
        samples = [sample for group in self.groups for sample in group_samples(self.config, group, step)]
        return Chunk(samples, last=True, on_policy=False)

    def take_groups(self) -> tuple[list[Group], dict[str, float]]:
        return self.groups, {}

    def finish_sampling(self) -> None: ...

    def repeat_lost_requests(self) -> None: ...

    def _next_groups(self) -> list[Group]:
        inputs = self.inputs
        assert inputs.worked
        groups = []
        for index, (problem, prompts) in enumerate(inputs.prompt_source.next()):
            responses = []
            for prompt in prompts:
                completion = inputs.worked.completion(problem, prompt)
                text = inputs.prompter.decode(completion.tokens)
                responses.append(inputs.reward_function.graded(problem, prompt, completion, text))
            groups.append(Group(index, problem, responses, [1.0] * len(responses)))
        return groups


class SupervisedManager(RolloutManager):
    """It has samplers only if the run is scored as it goes, and they get the weights only then."""

    def start(self, learner: LearnerState, step: int, prompt_state: dict[str, Any] | None) -> None:
        self.published_step = step
        if self.config.needs_sampler:
            super().start(learner, step, prompt_state)
        else:
            self.generator = self.ranks.make_on_rank_0(self._open_generator, prompt_state or {"batches": step})

    def sample(self, step: int) -> Iterator[Chunk]:
        self.recovery.note_progress()
        return super().sample(step)

    def sync_weights(self, step: int) -> dict[str, float]:
        return {}

    def evaluate(self, step: int, held_out: bool = False) -> dict[str, float]:
        if step != self.published_step:
            super().sync_weights(step)
            self.check()
            self.published_step = step
        return super().evaluate(step, held_out)

    def _open_generator(self, state: dict[str, Any]) -> WorkedGenerator:
        return WorkedGenerator(self.config, self.inputs, state)
