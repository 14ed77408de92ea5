"""Turns the prompt source's questions into chunks of samples for the learner."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from megatron_polygrpo.algorithm.advantages import fill_with_untied, group_samples
from megatron_polygrpo.base.records import Chunk, Group
from megatron_polygrpo.config.resolve import colocated
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.data.prompt_source import PromptSource
from megatron_polygrpo.grading.custom import Hook, with_advantages
from megatron_polygrpo.grading.rewards import RewardFunction
from megatron_polygrpo.rollout.drafts import Draft, TokenBudget
from megatron_polygrpo.rollout.sampler import Sampler
from megatron_polygrpo.rollout.stream import GroupStream

GRADERS = 8


def chunk_tokens(config: Config) -> float:
    """How much work the learner waits for. It overlaps with sampling only where the two run apart."""
    needs_whole_step = config.train.updates_per_step > 1 or config.method.max_refills or config.method.advantages
    if config.rollout.backend != "sglang" or colocated(config) or needs_whole_step:
        return math.inf
    dp, pp = config.parallel.dp, config.parallel.pp
    return config.train.micro_batch_tokens * dp * (1 if pp == 1 else 4 * pp)  # each chunk drains the pipeline


class RolloutGenerator:
    """Samples and grades each step's groups. It lives on rank 0. After a SamplerLost, a call may be made again."""

    def __init__(
        self,
        config: Config,
        source: PromptSource,
        reward_function: RewardFunction,
        sampler: Sampler,
        state: dict[str, Any],
        advantages: Hook | None = None,
    ) -> None:
        """`state` is an earlier generator's. `advantages` is the function that `method.advantages` names."""
        self.config = config
        self.source = source
        self.reward_function = reward_function
        self.sampler = sampler
        self.advantages = advantages
        self.graders = ThreadPoolExecutor(GRADERS, "grader")
        source.load_state_dict(state)
        self.carried = [Draft.from_state_dict(each, source) for each in state.get("carried", [])]
        self.budget = TokenBudget(config.rollout.carry_over, config.train.questions_per_step, state.get("lengths", []))
        self.state = self._state_dict()  # as of the last batch that was sampled whole
        self.stream: GroupStream | None = None  # the batch that is being sampled
        self.batch_groups: list[Group] = []  # what it has given so far
        self.groups: list[Group] = []  # of the step in hand, those that a refill replaced included
        self.handed_over = 0  # how many of them the learner has
        self.batches = 0  # that the step in hand has sampled whole
        self.rounds = 0  # the most tokens that a response has gained in it
        self.ahead: set[int] = set()  # the steps that were sampled before the update before them
        self.on_policy = True  # whether the step in hand is not among them
        self.upcoming = self.graders.submit(source.next)

    def next_chunk(self, step: int) -> Chunk:
        config, wanted = self.config, self.config.train.questions_per_step
        self._take(step)
        while self.stream and math.isinf(chunk_tokens(config)):
            self._take(step)
        refills = config.method.max_refills
        while refills and self.batches <= refills and sum(group.is_mixed for group in self.groups) < wanted:
            self._take(step)
        if self.advantages:
            self.groups = with_advantages(self.advantages, sorted(self.groups, key=lambda group: group.index))
        taken = self.groups[self.handed_over :]
        if refills:
            taken = fill_with_untied(self.groups, wanted)
        elif config.train.updates_per_step > 1:  # the updates share out the groups by their index
            taken = [replace(group, index=index) for index, group in enumerate(taken)]
        self.handed_over = len(self.groups)
        last = self.stream is None
        if last and config.rollout.max_staleness and step < self.source.steps:
            self._begin_batch(step + 1, first_index=0)
            self.ahead.add(step + 1)
        self.on_policy = step not in self.ahead
        samples = [sample for group in taken for sample in group_samples(config, group, step)]
        return Chunk(samples, last, self.on_policy)

    def take_groups(self) -> tuple[list[Group], dict[str, float]]:
        """Ends the step in hand."""
        groups = self.groups if self.on_policy else [_all_stale(group) for group in self.groups]
        metrics: dict[str, float] = {"rounds": self.rounds, "carried": len(self.carried)}
        self.groups = []
        self.handed_over = self.batches = self.rounds = 0
        return groups, metrics

    def finish_sampling(self) -> None:
        """Waits for a step that is sampled ahead, since a server takes no weights while it writes."""
        if self.stream:
            self.stream.wait_for(math.inf)

    def repeat_lost_requests(self) -> None:
        if self.stream:
            self.stream.submit(self.sampler)

    def close(self) -> None:
        self.graders.shutdown(wait=False, cancel_futures=True)

    def _begin_batch(self, step: int, first_index: int) -> GroupStream:
        """New questions, and the groups carried over. Those are numbered last, but start first."""
        questions = self.upcoming.result()
        drafts = dict(enumerate(self.carried, first_index + len(questions)))
        for place, question in enumerate(questions):
            drafts[first_index + place] = Draft.begin(question, self.source.batches, place)
        return self._begin_stream(drafts, math.inf if step == self.source.steps else self.budget.tokens())

    def _begin_stream(self, drafts: dict[int, Draft], budget: float) -> GroupStream:
        rollout, scaled = self.config.rollout, self.config.method.scale_advantages
        self.stream = GroupStream(
            drafts, budget, rollout, self.source.prompter, self.reward_function, self.graders, scaled
        )
        self.stream.submit(self.sampler)
        return self.stream

    def _take(self, step: int) -> None:
        """Adds the next groups to finish, numbered on from the step's earlier batches."""
        stream = self.stream or self._begin_batch(step, self.batches * self.config.train.questions_per_step)
        taken = stream.take(chunk_tokens(self.config))
        self.groups += taken
        self.batch_groups += taken
        if stream.pending:
            return
        unfinished = dict(sorted(stream.unfinished.items()))
        if len(self.batch_groups) < self.config.train.updates_per_step:  # each update needs something to learn from
            self._begin_stream(unfinished, stream.budget)
        else:
            self._end_batch(list(unfinished.values()))

    def _end_batch(self, unfinished: list[Draft]) -> None:
        groups = sorted(self.batch_groups, key=lambda group: group.index)
        written = [response.completion for group in groups for response in group.responses]
        written += [completion for draft in unfinished for completion in draft.written]
        self.rounds = max(self.rounds, *(len(completion.tokens) - completion.stale for completion in written))
        self.source.observe(groups)
        self.budget.observe(max(len(each.completion.tokens) for each in group.responses) for group in groups)
        self.carried = [draft.aged() for draft in unfinished]
        self.state = self._state_dict()
        self.stream = None
        self.batch_groups = []
        self.batches += 1
        self.upcoming = self.graders.submit(self.source.next)  # made while the learner works

    def _state_dict(self) -> dict[str, Any]:
        state = self.source.state_dict()
        if self.carried or self.config.rollout.carry_over:
            state |= {"carried": [draft.state_dict() for draft in self.carried], "lengths": list(self.budget.lengths)}
        return state


def _all_stale(group: Group) -> Group:
    responses = [
        replace(response, completion=replace(response.completion, stale=len(response.completion.tokens)))
        for response in group.responses
    ]
    return replace(group, responses=responses)
