"""Random weights never stop, so a benchmark tells a real server how long each response is."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.sizes import TINY
from megatron_polygrpo.base.files import read_json
from megatron_polygrpo.base.records import Completion, Problem, Prompt, Response
from megatron_polygrpo.config.settings import MethodConfig
from megatron_polygrpo.rollout.server_client import ServerClient
from megatron_polygrpo.rollout.servers import ServerPool

LONG_LANGUAGES = ("bn", "th")
LONGEST = 2048


class Lengths:
    """For each language, a response's length on each of some problems. English's stands for a free response's."""

    def __init__(self, path: str = "") -> None:
        """`path` is a JSON file of lists by language. With none they are log-normal, and some languages run long."""
        rng = np.random.default_rng(0)
        usual = 4 if TINY else 150
        medians = {code: usual * (2 if code in LONG_LANGUAGES else 1) for code in MethodConfig().languages}
        drawn = {code: rng.lognormal(np.log(median), 0.5, 250).astype(int) + 1 for code, median in medians.items()}
        self.by_language = read_json(Path(path)) if path else drawn

    def of(self, prompt: Prompt) -> int:
        """The question begins with its number, as `write_task` makes it."""
        lengths = self.by_language[prompt.language or "en"]
        return min(LONGEST, int(lengths[int(re.findall(r"#(\d+)", prompt.text)[0]) % len(lengths)]))


def force_lengths(lengths: Lengths) -> None:
    """From now on every pool's responses end at their given length. All else is the product's own."""
    prompt_tokens: dict[str, int] = {}  # a response that is carried over comes back with a longer prompt
    unscripted = ServerPool._generate

    async def generate(
        pool: ServerPool, server: ServerClient, sampling: dict[str, Any], version: str, prompts: list[Prompt]
    ) -> list[Completion]:
        if not prompts[0].text:  # a run's check of its weights
            return await unscripted(pool, server, sampling, version, prompts)
        written = [len(each.tokens) - prompt_tokens.setdefault(each.text, len(each.tokens)) for each in prompts]
        left = [lengths.of(prompt) - count for prompt, count in zip(prompts, written, strict=True)]
        limits = [min(count, sampling["max_new_tokens"]) for count in left]
        settings = [{**sampling, "max_new_tokens": limit, "ignore_eos": True} for limit in limits]
        body = {"input_ids": [p.tokens.tolist() for p in prompts], "sampling_params": settings, "return_logprob": True}
        completions = []
        for prompt, wanted, reply in zip(prompts, left, await server.call("generate", body), strict=True):
            server.prefilled += prefilled(reply)
            logprobs = np.array([entry[0] for entry in reply["meta_info"]["output_token_logprobs"]], np.float32)
            completions.append(Completion(np.array(reply["output_ids"], np.int32), logprobs, len(logprobs) < wanted))
            pool.lengths.observe(prompt, completions[-1])
        return completions

    ServerPool._generate = generate  # type: ignore[method-assign, assignment]


def prefilled(reply: dict[str, Any]) -> int:
    return reply["meta_info"]["prompt_tokens"] - reply["meta_info"]["cached_tokens"]


def half_tied(problem: Problem, response: Response) -> float:
    return int(problem.answer) % 2 * (response.prompt.seed % 7)


def write_task(folder: Path, model: Path, questions: int, steps: int) -> list[str]:
    """The settings of a run in which no question comes twice. In bytes, the prompts are as long as MGSM's in tokens."""
    folder.mkdir(parents=True)
    rows = ({"question": f"#{n} " + "x" * (40 + n * 37 % 101), "answer": str(n)} for n in range(questions * steps))
    (folder / "problems.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [
        f"model.path={model}",
        f"data.train={folder / 'problems.jsonl'}",
        f"run.dir={folder / 'run'}",
        f"reward.custom={__name__}:half_tied",
        f"prompt.template={'o' * 50}{{question}}{{instruction}}",
        "prompt.instruction= In {language}.",
        "rollout.backend=sglang",
        f"rollout.max_new_tokens={LONGEST}",
        "rollout.max_prompt_tokens=256",
        f"train.questions_per_step={questions}",
        f"train.steps={steps}",
    ]
