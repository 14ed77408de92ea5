"""Tiny random models, a toy task that they can learn, and ways to run the command on them."""

import copy
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, Gemma3Config

from megatron_polygrpo.models.random_model import write_byte_tokenizer

VOCAB = 267  # more rows than tokens, like Qwen's head, and not divisible by 2 or 4
# Wide enough for fused attention and for FP8's blocks.
GPU_SHAPE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
CARRYING = ["rollout.carry_over=0.4", "rollout.max_new_tokens=100"]  # for the brief task
# Windows are shorter than most prompts. No two of a model's scales or RoPEs are alike, and the scalings all matter.
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}
GEMMA = {
    "kind": "gemma3_text",
    "tied": True,
    "head_dim": 16,
    "query_pre_attn_scalar": 9,
    "sliding_window": 7,
    "sliding_window_pattern": 2,
    "pad_token_id": None,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e2},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0},
    },
}
WINDOWED_MISTRAL = {"kind": "mistral", "sliding_window": 7}
# R1's distillation has attn_factor, which Transformers ignores.
YARN_QWEN3 = {"kind": "qwen3", "head_dim": 16, "rope_parameters": YARN | {"attn_factor": 0.5}}
YARN_QWEN3 |= {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
RELATIVES = {"gemma": GEMMA, "windowed-mistral": WINDOWED_MISTRAL, "yarn-qwen3": YARN_QWEN3}
REWARD = "def letters(problem, response):\n    return sum(c.isalpha() and c.isascii() for c in response.text) / 12\n"


def make_model(
    folder, kind="qwen2", tied=False, dtype=torch.float32, seed=0, shard="5GB", spread=0.1, vision=False, **settings
):
    """Biases and norms are random too, and queries are grouped, so that no mix-up of them can hide."""
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 8}
    shape |= {"num_key_value_heads": 4, "vocab_size": VOCAB, "max_position_embeddings": 4096}
    shape |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "eos_token_id": 258, "bos_token_id": 256}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, tie_word_embeddings=tied, **copy.deepcopy(shape | settings))
    if vision:
        tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        tower |= {"image_size": 28, "patch_size": 14}
        config = Gemma3Config(text_config=config, vision_config=tower, mm_tokens_per_image=4, eos_token_id=[258, 257])
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name and kind != "gemma3_text" else 0.0, spread)
    # Qwen2.5 ships these, and no sampler may apply them.
    model.generation_config.update(do_sample=True, repetition_penalty=1.5, top_k=5, top_p=0.5, temperature=0.3)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    write_byte_tokenizer(folder)
    return Path(folder)


def make_task(folder, model):
    """A config whose reward is for writing letters. An epoch is three steps."""
    rows = [{"question": f"{n} + {n}?", "answer": str(2 * n), "language": "en"} for n in range(13)]
    (folder / "problems.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text(REWARD)
    config = {
        "model": {"path": str(model)},
        "data": {"train": str(folder / "problems.jsonl")},
        "prompt": {"template": "{question}{instruction}", "instruction": " In {language}."},
        "reward": {"custom": [f"{folder / 'reward.py'}:letters"]},
        "train": {"steps": 4, "questions_per_step": 4, "lr": 3e-3, "micro_batch_tokens": 256},
        "rollout": {"backend": "embedded", "max_new_tokens": 12, "temperature": 0.7},
        "run": {"device": "cpu"},
    }
    (folder / "toy.yaml").write_text(json.dumps(config))
    return folder / "toy.yaml"


def make_brief_task(folder, **shape):
    """Its model has many stop tokens, so responses end of themselves and at very different lengths."""
    return make_task(folder, make_model(folder / "model", eos_token_id=list(range(240, 259)), **shape))


def command(*arguments):
    return [sys.executable, "-m", "megatron_polygrpo", *map(str, arguments)]


def polygrpo(*arguments, status=0, **options):
    result = subprocess.run(command(*arguments), capture_output=True, text=True, **options)
    assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
    assert not re.search(r"leaked|Exception ignored|Warning: ", result.stderr), result.stderr  # a library's noise
    return result


def read_lines(path):
    """Whole lines only, since a live run may be writing the last."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def metrics(run):
    return read_lines(run / "metrics.jsonl")


def wait_until(condition, process=None, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        assert process is None or process.poll() is None, f"it ended with {process.returncode}"
        time.sleep(0.02)
    return found
