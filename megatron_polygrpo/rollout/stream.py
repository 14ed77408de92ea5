"""One round of sampling: each group is graded as soon as its responses are whole."""

from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial

from megatron_polygrpo.algorithm.advantages import group_advantages
from megatron_polygrpo.base.errors import SamplerLost
from megatron_polygrpo.base.records import Completion, Group
from megatron_polygrpo.config.settings import RolloutConfig
from megatron_polygrpo.data.prompter import Prompter
from megatron_polygrpo.distributed.waiting import wait_for_any
from megatron_polygrpo.grading.rewards import RewardFunction
from megatron_polygrpo.rollout.drafts import Draft
from megatron_polygrpo.rollout.sampler import Sampler


class GroupStream:
    """Hands over groups in the order in which they finish, and keeps those that outrun the budget."""

    def __init__(
        self,
        drafts: dict[int, Draft],
        budget: float,
        rollout: RolloutConfig,
        prompter: Prompter,
        reward_function: RewardFunction,
        graders: Executor,
        scale_advantages: bool,
    ) -> None:
        """`drafts` are by their index in the step. Each response gains at most `budget` tokens."""
        self.drafts = drafts
        self.budget = budget
        self.rollout = rollout
        self.prompter = prompter
        self.reward_function = reward_function
        self.graders = graders
        self.scale_advantages = scale_advantages
        self.pending: dict[int, Future[Group | Draft] | None] = dict.fromkeys(drafts)
        self.unfinished: dict[int, Draft] = {}

    def submit(self, sampler: Sampler) -> None:
        """Asks for every group that was never asked for, or was lost."""
        missing = [i for i, group in self.pending.items() if not group or isinstance(group.exception(), SamplerLost)]
        drafts = [self.drafts[index] for index in missing]
        # A resume may have lowered the limit below what a carried response already has.
        limits = [max(1, int(min(self.budget, self.rollout.max_new_tokens - draft.length))) for draft in drafts]
        sampled = sampler.submit([draft.continuations() for draft in drafts], self.rollout.temperature, limits)
        for index, completions in zip(missing, sampled, strict=True):
            graded = self.pending[index] = Future()
            completions.add_done_callback(partial(self._hand_over, index, graded))

    def wait_for(self, tokens: float) -> dict[int, Group | Draft]:
        """What is in and not yet taken, once it has this many tokens to learn from or nothing is left to come."""
        ready = {}
        waiting = {future: index for index, future in self.pending.items() if future}
        while waiting and tokens > 0:
            for future in wait_for_any(waiting):
                outcome = ready[waiting.pop(future)] = future.result()
                if isinstance(outcome, Group) and outcome.has_gradient:
                    tokens -= sum(len(each.prompt.tokens) + len(each.completion.tokens) for each in outcome.responses)
        return dict(sorted(ready.items()))

    def take(self, tokens: float) -> list[Group]:
        groups = []
        for index, outcome in self.wait_for(tokens).items():
            del self.pending[index]
            if isinstance(outcome, Group):
                groups.append(outcome)
            else:
                self.unfinished[index] = outcome
        return groups

    def _hand_over(self, index: int, graded: Future[Group | Draft], completions: Future[list[Completion]]) -> None:
        """Grading happens off the sampler's thread, so it never holds up sampling."""
        with suppress(RuntimeError):  # the run has ended, and its graders with it
            self.graders.submit(self._finish, index, graded, completions)

    def _finish(self, index: int, graded: Future[Group | Draft], completions: Future[list[Completion]]) -> None:
        try:
            draft = self.drafts[index].extended(completions.result(), self.prompter.stop_strings)
            graded.set_result(self._grade(index, draft) if draft.is_whole(self.rollout.max_new_tokens) else draft)
        except Exception as error:
            graded.set_exception(error)

    def _grade(self, index: int, draft: Draft) -> Group:
        problem, prompts = draft.question
        responses = [
            self.reward_function(problem, prompt, completion, self.prompter.decode(completion.tokens))
            for prompt, completion in zip(prompts, draft.written, strict=True)
        ]
        self.reward_function.add_group_rewards(problem, responses)
        advantages = group_advantages([response.reward for response in responses], self.scale_advantages)
        return Group(index, problem, responses, advantages)
