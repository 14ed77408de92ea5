"""Sampling a step with our server and client, against a bare client of SGLang, for the same prompts and lengths.

`data.train` and `model.path` give the questions and the tokenizer. Unset: the shipped word problems, and bytes.
"""

import asyncio
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import aiohttp
import numpy as np

from benchmarks import work
from benchmarks.scripted import LONG_LANGUAGES, Lengths, force_lengths, prefilled
from benchmarks.sizes import TINY
from megatron_polygrpo.base.records import Prompt
from megatron_polygrpo.config.reading import load_config
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.data.problems import load_problems
from megatron_polygrpo.data.prompt_source import PromptSource
from megatron_polygrpo.data.prompter import Prompter
from megatron_polygrpo.models.locate import Model
from megatron_polygrpo.rollout.scheduling import ExpectedLengths, share_out
from megatron_polygrpo.rollout.servers import ServerPool

GROUPS, MEDIAN_TOKENS = (2, 3) if TINY else (256, 200) if work.ON_GPU else (24, 40)
LIMIT = 1024
UNTUNED = "--attention-backend=triton --sampling-backend=pytorch --disable-prefill-cuda-graph"
UNTUNED += " --schedule-conservativeness=1"


class SeedIsLength(Lengths):
    def of(self, prompt: Prompt) -> int:
        return prompt.seed


async def bare_client(pool: ServerPool, requests: list[tuple[np.ndarray, int]]) -> int:
    """One request for each response, all at once. Returns the prompt tokens that the server computed."""
    address = pool.servers[0].address
    options: dict = {
        "connector": aiohttp.TCPConnector(limit=0),
        "timeout": aiohttp.ClientTimeout(),
        "raise_for_status": True,
    }
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {address.key}"}, **options) as session:

        async def ask(prompt: np.ndarray, length: int) -> int:
            sampling = {"max_new_tokens": length, "ignore_eos": True}
            body = {"input_ids": prompt.tolist(), "sampling_params": sampling, "return_logprob": True}
            async with session.post(f"{address.url}/generate", json=body) as response:
                return prefilled(await response.json())

        return sum(await asyncio.gather(*(ask(*request) for request in requests)))


def make_groups(config: Config, model: Model, count: int) -> list[list[Prompt]]:
    """The product's prompts, with their ids renumbered to fit the model."""
    problems = load_problems(config.data if config.data.train else load_config("smollm2-135m", []).data)
    if len(problems) < count:  # numbered, so that no two groups share a question
        repeated = enumerate(islice(cycle(problems), count))
        problems = [replace(problem, question=f"{n}. {problem.question}") for n, problem in repeated]
    prompter = Prompter(Path(config.model.path or model.folder), config.prompt, vocab=2**31)
    config = replace(config, train=replace(config.train, questions_per_step=count))
    groups = [question.prompts for question in PromptSource(config, problems, prompter, 2048).next()]
    ids = np.unique(np.concatenate([prompt.tokens for group in groups for prompt in group]))
    return [[replace(p, tokens=ids.searchsorted(p.tokens) % model.arch.vocab) for p in group] for group in groups]


def with_lengths(groups: list[list[Prompt]], seed: int) -> list[list[Prompt]]:
    """Each prompt's seed becomes its response's length, which is log-normal."""
    rng = np.random.default_rng(seed)

    def length(prompt: Prompt) -> int:
        median = MEDIAN_TOKENS * (3 if prompt.language in LONG_LANGUAGES else 1)
        return int(np.clip(rng.lognormal(np.log(median), 0.5), 1, LIMIT))

    return [[replace(prompt, seed=length(prompt)) for prompt in group] for group in groups]


def our_client(pool: ServerPool, groups: list[list[Prompt]], by_length: bool = True) -> int:
    """Returns the prompt tokens that the server computed."""
    if not by_length:
        pool.lengths = ExpectedLengths()
    before = pool.servers[0].prefilled
    for future in pool.submit(groups, 1.0, LIMIT):
        future.result()
    return pool.servers[0].prefilled - before


def measure(pool: ServerPool, groups: list[list[Prompt]], clients: dict[str, Callable[[], int]], repeats: int) -> dict:
    """The clients take turns, each from an empty cache."""
    seconds: dict[str, list[float]] = {name: [] for name in clients}
    computed: dict[str, int] = {}

    def once(name: str) -> None:
        pool.sleep()
        pool.wake()
        computed[name] = clients[name]()

    for name in [*clients][: work.ON_GPU] + list(clients) * repeats:  # on a GPU the first compiles kernels
        seconds[name].append(work.seconds_of(once, name))
    total = sum(len(prompt.tokens) for group in groups for prompt in group)
    return {
        name: {"seconds": min(seconds[name]), "prompt_tokens_not_computed": 1 - computed[name] / total}
        for name in clients
    }


def balance(groups: list[list[Prompt]], expected: ExpectedLengths, replicas: int = 8) -> dict[str, float]:
    """The busiest replica's tokens over the mean, averaged over draws of the lengths. It needs no server."""
    tokens = np.array([[sum(p.seed for p in group) for group in with_lengths(groups, seed)] for seed in range(50)])
    in_turn = [list(range(first, len(groups), replicas)) for first in range(replicas)]
    ways = {"by expected work": share_out(expected.of(groups), replicas), "in turn": in_turn}
    loads = {name: np.array([tokens[:, share].sum(1) for share in way]) for name, way in ways.items()}
    return {name: float((load.max(0) / load.mean(0)).mean()) for name, load in loads.items()}


def compare(config: Config, model: Model, repeats: int) -> dict:
    groups = with_lengths(make_groups(config, model, GROUPS), 0)
    requests = [(prompt.tokens, prompt.seed) for group in groups for prompt in group]
    with work.serving(config, model) as pool:
        clients: dict[str, Callable[[], int]] = {
            "ours, lengths unknown": partial(our_client, pool, groups, by_length=False),  # and learns them
            "ours": partial(our_client, pool, groups),
            "our server, bare client": lambda: asyncio.run(bare_client(pool, requests)),
        }
        figures, expected = measure(pool, groups, clients, repeats), pool.lengths
    if work.ON_GPU:  # a CPU has only the one set of flags
        untuned = replace(config.rollout, server_args=UNTUNED.split(), concurrency=640)
        with work.serving(replace(config, rollout=untuned), model) as pool:
            clients = {"untuned server, bare client": lambda: asyncio.run(bare_client(pool, requests))}
            figures |= measure(pool, groups, clients, repeats)
    speedup = list(figures.values())[-1]["seconds"] / figures["ours"]["seconds"]
    busiest = balance(make_groups(config, model, 256), expected)
    return {"speedup": speedup} | figures | {"busiest of 8 replicas over their mean, 256 groups": busiest}


def run(args: Namespace, scratch: Path) -> dict:
    settings = [f"run.dir={scratch}", "rollout.backend=sglang", f"rollout.max_new_tokens={LIMIT}", *args.settings]
    config = work.make_config(*settings)
    models = work.make_models(scratch, args.model)
    force_lengths(SeedIsLength())
    return {"hardware": work.HARDWARE} | {name: compare(config, model, args.repeats) for name, model in models.items()}
