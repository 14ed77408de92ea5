"""A small random model that runs a real one's kernels, and questions and rewards to train it on."""

import json
import math
import zlib
from pathlib import Path
from typing import Any

import torch

from megatron_polygrpo.base.files import write_text
from megatron_polygrpo.base.records import Problem, Response
from megatron_polygrpo.models.architecture import Architecture
from megatron_polygrpo.models.families import FULL, SLIDING
from megatron_polygrpo.models.random_model import write_random_model

FFN_PER_RANK = 1280  # up to 1,024 columns, Megatron has another SwiGLU kernel than real models get
# A micro-batch then has more response tokens than a chunk of the head, and a step has several micro-batches.
QUESTIONS = 12
RESPONSE_TOKENS = 48
MICRO_BATCH_TOKENS = 2048
WINDOW = 32  # shorter than a response, so that it slides


def even_tokens(problem: Problem, response: Response) -> float:
    """A random model learns this in a few steps."""
    return float((response.completion.tokens % 2 == 0).mean())


def lottery(problem: Problem, response: Response) -> float:
    """No model can learn this, so its groups never tie and its gradient never vanishes."""
    return zlib.crc32(str(response.prompt.seed).encode()) / 2**32


def toy_shape(like: Architecture, tp: int, pp: int) -> dict[str, Any]:
    """The config.json of `like`, with its heads, tying, RoPE and kinds of layer, and widths that suit FP8 at `tp`."""
    layers = max(2, pp)
    shape = like.config | {
        "architectures": [like.family.hf_class],
        "vocab_size": 320,
        "pad_token_id": None,
        "hidden_size": 128 * max(2, tp),
        "intermediate_size": FFN_PER_RANK * tp,
        "num_hidden_layers": layers,
        "head_dim": like.head_dim,
        "num_attention_heads": tp * like.heads // like.kv_heads,
        "num_key_value_heads": tp,
    }
    if like.model_type == "llama":  # Transformers wants its width to be a multiple of its heads
        shape["hidden_size"] = math.lcm(128 * max(2, tp), tp * like.heads // like.kv_heads)
    if like.has_windows:
        shape["sliding_window"] = WINDOW
    kinds = list(dict.fromkeys(SLIDING if attention.window else FULL for attention in like.attention))
    if len(kinds) > 1 or like.config.get("layer_types"):
        shape["layer_types"] = [kinds[layer % len(kinds)] for layer in range(layers)]
    return shape


def toy_settings(folder: Path, shape: dict[str, Any], reward: str, dp: int = 1, seed: int = 0) -> list[str]:
    """Writes the model and the questions. `reward` is a function of this file."""
    spread = 0.5 / math.sqrt(shape["hidden_size"])
    write_random_model(folder / "model", shape, torch.bfloat16, spread, seed)
    questions = QUESTIONS * math.ceil(dp / 2)
    rows = ({"question": f"What is {n} + {n}?", "answer": 2 * n} for n in range(4 * questions))
    write_text(folder / "problems.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    return [
        f"model.path={folder / 'model'}",
        f"data.train={folder / 'problems.jsonl'}",
        f"run.dir={folder / 'run'}",
        f"run.seed={seed}",
        "prompt.template={question}{instruction}",
        "method.free=5",  # a random model obeys no instruction
        "method.constrained=0",
        f"reward.custom={__name__}:{reward}",
        "train.lr=1e-3",
        f"train.questions_per_step={questions}",
        f"train.micro_batch_tokens={MICRO_BATCH_TOKENS}",
        f"rollout.max_new_tokens={RESPONSE_TOKENS}",
        "rollout.max_prompt_tokens=256",
    ]
