"""The work that every contestant is given, and the clock."""

import gc
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.sizes import TINY
from megatron_polygrpo.algorithm.advantages import group_advantages
from megatron_polygrpo.base.files import read_json, read_json_lines
from megatron_polygrpo.base.records import Sample
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.config.reading import apply_overrides
from megatron_polygrpo.config.resolve import resolve_auto
from megatron_polygrpo.config.settings import Config, TrainConfig
from megatron_polygrpo.data.problems import load_problems
from megatron_polygrpo.data.prompt_source import PromptSource
from megatron_polygrpo.data.prompter import Prompter
from megatron_polygrpo.distributed.network import LOOPBACK, use_interface_of
from megatron_polygrpo.learner import runtime
from megatron_polygrpo.models.locate import Model, shipped_shape
from megatron_polygrpo.models.random_model import write_random_model
from megatron_polygrpo.models.sources import open_weights
from megatron_polygrpo.rollout.servers import ServerPool
from megatron_polygrpo.rollout.supervisor import ServerSupervisor

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
HARDWARE = torch.cuda.get_device_name() if ON_GPU else f"CPU, {torch.get_num_threads()} threads"
# Qwen2.5-1.5B's proportions: the feed-forward is 5.8 times as wide as the model, and the head is 15% of the weights.
SMALL: dict[str, Any] = {"hidden_size": 256, "intermediate_size": 1488, "num_hidden_layers": 4, "vocab_size": 3712}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 1, "max_position_embeddings": 8192, "rms_norm_eps": 1e-6}
SMALL |= {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "rope_theta": 1e6, "tie_word_embeddings": True}
# Tokens: all before the question; its median; the instruction before the language; and the start of the answer's turn.
OPENING, QUESTION, ASKING, CLOSING = 52, 88, 6, 5


def start_learner_process() -> None:
    runtime.prepare(DEVICE, TrainConfig())
    use_interface_of(LOOPBACK)
    dist.init_process_group("nccl" if ON_GPU else "gloo", store=dist.HashStore(), rank=0, world_size=1)


def make_config(*settings: str) -> Config:
    config = apply_overrides(Config(), settings)
    resolve_auto(config, DEVICE)
    return config


def shape_folder(size: str) -> Path:
    folder = shipped_shape(f"Qwen/Qwen2.5-{size}-Instruct")
    assert folder, size
    return folder


def find_shape(size: str) -> dict:
    return read_json(shape_folder(size) / "config.json")


def make_models(scratch: Path, only: str = "") -> dict[str, Model]:
    shapes = {"small": SMALL | {"num_hidden_layers": 1, "intermediate_size": 64, "vocab_size": 320} if TINY else SMALL}
    if ON_GPU and not TINY:
        # A 7B layer takes 6 GiB with its optimizer, reference and activations; the rest is for stock's logits.
        layers = min(28, (torch.cuda.get_device_properties(0).total_memory // 2**30 - 46) // 6)
        shapes = {"1.5B": find_shape("1.5B")}
        shapes[f"7B, {layers} layers"] = find_shape("7B") | {"num_hidden_layers": layers}
        shapes = {name: shape for name, shape in shapes.items() if name.startswith(only)}
    models = {}
    for number, (name, shape) in enumerate(shapes.items()):
        folder = scratch / f"model-{number}"
        models[name] = write_random_model(folder, shape, torch.bfloat16 if ON_GPU else torch.float32)
    return models


def response_lengths(rng: np.random.Generator, count: int) -> np.ndarray:
    return np.clip(rng.lognormal(np.log(9 if TINY else 270), 0.6, count), 1, 1024).astype(int)


def prompt_source(config: Config, tokenizer: Path) -> PromptSource:
    return PromptSource(config, load_problems(config.data), Prompter(tokenizer, config.prompt, vocab=2**31), 2048)


def group_prompts(groups: int, source: Sequence[str] = ()) -> list[list[np.ndarray]]:
    """As the product builds them from `source`, a file of questions and a tokenizer's folder.

    With no source they are random tokens, in the lengths that MGSM and Qwen2.5's tokenizer give each part.
    """
    if source:
        config = make_config(f"data.train={source[0]}", f"train.questions_per_step={groups}")
        batch = prompt_source(config, Path(source[1])).next()
        return [[prompt.tokens for prompt in question.prompts] for question in batch]
    rng = np.random.default_rng(0)
    opening, asking, closing = (rng.integers(2**17, size=size) for size in (OPENING, ASKING, CLOSING))
    questions = [rng.integers(2**17, size=int(rng.lognormal(np.log(QUESTION), 0.65))) for _ in range(groups)]
    instructions = [[], *([*asking, language, 0] for language in range(4))]
    return [[np.array([*opening, *question, *each, *closing]) for each in instructions] for question in questions]


def make_samples(
    groups: int, vocab: int, tied: bool, keep: float = 1.0, length: int | None = None, source: Sequence[str] = ()
) -> list[Sample]:
    """With `tied`, half the groups are. The KL falls on exactly the share `keep` of each half: a step without luck."""
    rng, samples = np.random.default_rng(0), []
    for group, prompts in enumerate(group_prompts(groups, source)):
        is_tied, kl = tied and group % 2 == 1, 1 / keep if group // 2 % round(1 / keep) == 0 else 0.0
        weight, kl_scale = (kl, 1.0) if is_tied else (1.0, kl)
        advantages = group_advantages([1] * 5 if is_tied else [2, 0, 1, 2, 1])
        for prompt, advantage, drawn in zip(prompts, advantages, response_lengths(rng, 5), strict=True):
            response = rng.integers(259, vocab, length or drawn)
            sampled = np.full(len(response), -np.log(vocab), np.float32)
            samples.append(Sample(prompt % vocab, response, sampled, advantage, weight, group, kl_scale))
    return samples


def samples_of(requests: list[tuple[np.ndarray, int]], vocab: int) -> list[Sample]:
    """Random responses of the given lengths to these prompts."""
    rng = np.random.default_rng(0)
    return [
        Sample(prompt, rng.integers(259, vocab, length), np.full(length, -np.log(vocab), np.float32), rng.normal())
        for prompt, length in requests
    ]


def unshared(samples: list[Sample]) -> list[Sample]:
    """The same lengths, but each prompt has a first token of its own, so that nothing is computed once for several."""
    return [replace(each, prompt=np.concatenate(([n], each.prompt[1:])), group=n) for n, each in enumerate(samples)]


def make_learner(config: Config, model: Model) -> Any:
    from megatron_polygrpo.learner.learner import Learner
    from megatron_polygrpo.learner.state import LearnerState

    config.train.max_sampler_gap = math.inf  # the work's log-probs are made up
    learner = Learner(config, model.arch, open_weights(model))
    LearnerState(learner).load(open_weights(model))
    return learner


@contextmanager
def serving(config: Config, model: Model) -> Iterator[ServerPool]:
    for folder in (RunFolder(config.run.dir).live, RunFolder(config.run.dir).logs):
        folder.mkdir(parents=True, exist_ok=True)
    with closing(ServerSupervisor(config, model, 0, 0, LOOPBACK)), closing(ServerPool(config, [], LOOPBACK)) as pool:
        yield pool


def train(arguments: Sequence[str], run: Path, prelude: str = "", checkout: Path | None = None) -> list[dict[str, Any]]:
    """Each step's metrics, from the command in a process of its own. `prelude` is Python that runs before it."""
    path = [str(checkout or Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path)} | ({} if ON_GPU else {"OMP_NUM_THREADS": "1"})
    program = f"{prelude}\nfrom megatron_polygrpo.cli import main\nmain()"
    subprocess.run([sys.executable, "-P", "-c", program, "train", *arguments], check=True, env=environment)
    return list(read_json_lines(RunFolder(run).metrics))


def seconds_of(action: Callable[..., object], *args: Any) -> float:
    start = time.perf_counter()
    action(*args)
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
