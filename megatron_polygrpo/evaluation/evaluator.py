"""Puts a benchmark's questions to a sampler, and saves each graded response as it arrives."""

import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import batched, groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tqdm import tqdm

from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.files import read_json, read_json_lines, write_json
from megatron_polygrpo.base.languages import language_code
from megatron_polygrpo.base.records import Completion, Prompt
from megatron_polygrpo.base.seeds import derive_seed
from megatron_polygrpo.config.migration import upgraded_record
from megatron_polygrpo.config.resolve import concurrency, replicas
from megatron_polygrpo.config.settings import Config, EvalConfig, Fixed, fixed_settings
from megatron_polygrpo.data.problems import fingerprint
from megatron_polygrpo.distributed.signals import check_stop
from megatron_polygrpo.distributed.waiting import wait_for_any
from megatron_polygrpo.evaluation.benchmarks import Item
from megatron_polygrpo.evaluation.folder import RECORD, RESPONSES, Row, refuse_changes
from megatron_polygrpo.evaluation.strictness import is_leniently_right, is_strictly_right
from megatron_polygrpo.grading.rewards import RewardFunction

if TYPE_CHECKING:
    from megatron_polygrpo.data.chat import ChatPrompter
    from megatron_polygrpo.data.prompter import Prompter
    from megatron_polygrpo.rollout.endpoint import Endpoint
    from megatron_polygrpo.rollout.sampler import Sampler

GRADERS = 8


class Condition(NamedTuple):
    """One way to ask every question."""

    name: str
    languages: list[str | None]  # asked of each response; None leaves it free
    temperature: float


class Request(NamedTuple):
    """One question, asked in one way."""

    condition: Condition
    item: Item

    @property
    def key(self) -> tuple[str, str, int, str]:
        return self.condition.name, self.item.benchmark, self.item.number, str(self.item.problem.language)


def free_responses(limits: EvalConfig) -> list[Condition]:
    return [Condition("free", [None] * limits.samples, limits.temperature)]


class Evaluator:
    """Asks every item under every condition, and can resume."""

    def __init__(
        self,
        config: Config,
        items: Sequence[Item],
        conditions: Sequence[Condition],
        prompter: Prompter | ChatPrompter,
    ) -> None:
        samples = config.eval.samples
        require(samples == 1 or config.eval.temperature > 0, f"eval.samples={samples} needs eval.temperature above 0.")
        self.config = config
        self.items = items
        self.conditions = conditions
        self.prompter = prompter
        # A benchmark is only graded. The training rewards were not written for its questions.
        self.reward_function = RewardFunction(replace(config.reward, custom=[], group=[], language=0.0))

    def check_fit(self, context: int, remedy: str = "Lower eval.max_new_tokens.") -> None:
        """A benchmark with questions left out would be another benchmark."""
        room = context - self.config.eval.max_new_tokens - 2  # SGLang keeps two positions for itself
        require(room > 0, f"eval.max_new_tokens leaves no room for a prompt in {context} tokens. {remedy}")
        languages = list({language for condition in self.conditions for language in condition.languages})
        usable = self.prompter.usable([item.problem for item in self.items], languages, room)
        require(len(usable) == len(self.items), f"An evaluation cannot leave out the questions above. {remedy}")

    def begin(self, folder: Path, description: Row, identity: Row) -> list[Request]:
        """Returns what is still to ask. `identity` tells this model from others."""
        problems = {name: [item.problem for item in its] for name, its in groupby(self.items, lambda i: i.benchmark)}
        fixed = fixed_settings(self.config, Fixed.EVALUATION)
        fixed |= {"The language detector": self.reward_function.detector.name}
        fixed |= {"The way of asking": [list(condition) for condition in self.conditions]}
        record: Row = description | {
            "identity": identity | {"The tokenizer's fingerprint": self.prompter.fingerprint()},
            "settings": fixed,
            "high_resource": [language_code(name) for name in self.config.eval.high_resource],
            "questions": {name: fingerprint(its) for name, its in problems.items()},
            "responses": len(self.items) * sum(len(condition.languages) for condition in self.conditions),
        }
        path = folder / RESPONSES
        if path.exists() and path.stat().st_size:
            before = read_json(folder / RECORD)
            remedy = f"Put it back to resume {folder}, or give another --out."
            require(
                before["questions"] == record["questions"],
                f"The questions have changed: see eval.benchmarks, eval.languages and eval.limit. {remedy}",
            )
            refuse_changes(before["identity"], record["identity"], remedy)
            refuse_changes(upgraded_record(before["settings"]), record["settings"], remedy)
        write_json(folder / RECORD, record | {"finished": False})
        path.touch()
        return self.unanswered(folder)

    def unanswered(self, folder: Path) -> list[Request]:
        done = self._keep_whole_groups(folder / RESPONSES)
        requests = (Request(condition, item) for condition in self.conditions for item in self.items)
        return [request for request in requests if request.key not in done]

    def answer(self, folder: Path, requests: Sequence[Request], sampler: Sampler | Endpoint) -> None:
        bar = tqdm(total=len(requests), unit="question", desc="evaluating", leave=False, disable=None)
        with bar, ThreadPoolExecutor(GRADERS) as graders, (folder / RESPONSES).open("a", encoding="utf-8") as file:
            for arrived in self._sample(requests, sampler):
                for lines in graders.map(lambda answer: self._lines(*answer), arrived):
                    file.write(lines)
                    file.flush()
                    bar.update()
            os.fsync(file.fileno())

    def score_step(self, folder: Path, description: Row, sampler: Sampler) -> None:
        """All at once, in an empty folder, since a run's samplers hold these weights only until its next step."""
        self.answer(folder, self.begin(folder, description, {}), sampler)
        self.finish(folder)

    def finish(self, folder: Path) -> None:
        write_json(folder / RECORD, read_json(folder / RECORD) | {"finished": True})

    def _keep_whole_groups(self, path: Path) -> set[tuple]:
        """Cuts off the responses to a question that an interruption left half saved."""
        sizes = {condition.name: len(condition.languages) for condition in self.conditions}
        done = set()
        whole = 0
        with path.open("r+b") as file:
            for row, _ in zip(read_json_lines(path), file, strict=False):
                if row["sample"] == sizes[row["condition"]] - 1:
                    done.add((row["condition"], row["benchmark"], row["problem"], row["question_language"]))
                    whole = file.tell()
            file.truncate(whole)
        return done

    def _sample(
        self, requests: Sequence[Request], sampler: Sampler | Endpoint
    ) -> Iterator[list[tuple[Request, list[Prompt], list[Completion]]]]:
        """Keeps one or two loads in the samplers' hands, so that they never idle and memory stays bounded."""
        limits = self.config.eval
        load = concurrency(self.config) * replicas(self.config)
        pending: dict[Future[list[Completion]], tuple[Request, list[Prompt]]] = {}

        def arrivals(until: int) -> Iterator[list[tuple[Request, list[Prompt], list[Completion]]]]:
            while len(pending) > until:
                check_stop()
                done = wait_for_any(pending)
                yield [(*pending.pop(f), f.result()) for f in list(pending) if f in done and not f.exception()]
                for future in done:
                    future.result()  # a failure is raised once its neighbours are saved

        try:
            for condition, theirs in groupby(requests, lambda request: request.condition):
                for batch in batched(theirs, max(1, load // len(condition.languages)), strict=False):
                    groups = [self._prompts(request) for request in batch]
                    futures = sampler.submit(
                        groups, condition.temperature, limits.max_new_tokens, limits.top_p, limits.top_k
                    )
                    pending.update(zip(futures, zip(batch, groups, strict=True), strict=True))
                    yield from arrivals(until=len(batch))
            yield from arrivals(until=0)
        finally:
            for future in pending:
                future.cancel()

    def _prompts(self, request: Request) -> list[Prompt]:
        languages = request.condition.languages
        seeds = [derive_seed("eval", self.config.run.seed, *request.key, index) for index in range(len(languages))]
        return self.prompter.prompts(request.item.problem.question, languages, seeds)

    def _lines(self, request: Request, prompts: list[Prompt], completions: list[Completion]) -> str:
        item = request.item
        problem = request.item.problem
        lines = []
        for sample, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            text, length = self.prompter.read(completion)
            response = self.reward_function.graded(problem, prompt, completion, text)
            row = {
                "condition": request.condition.name,
                "benchmark": item.benchmark,
                "problem": item.number,
                "question_language": problem.language,
                "sample": sample,
                "question": problem.question,
                "answer": problem.answer,
                "language": prompt.language,
                "written_in": response.written_in,
                "obeyed": response.as_asked if prompt.language else response.as_question,
                "response": response.text,
                "extracted": response.grade.extracted,
                "strict": is_strictly_right(response),
                "lenient": is_leniently_right(problem, response),
                "format": response.grade.format,
                "too_short": response.grade.too_short,
                "grading_failed": response.grade.failed,
                "truncated": completion.truncated,
                "tokens": length,
                "response_ids": completion.tokens.tolist(),
            }
            lines.append(json.dumps(row, ensure_ascii=False) + "\n")
        return "".join(lines)
