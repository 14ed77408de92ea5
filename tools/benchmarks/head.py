"""The head's peak memory for 16,384 tokens, forward and backward, with Qwen2.5-1.5B's head in BF16.

Two thirds of the tokens are in responses. On a CPU the stock head needs 16 GiB.
"""

import re
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import work
from benchmarks.sizes import TINY
from megatron_polygrpo.learner.head import Head, stand_in_loss

TOKENS, HIDDEN, VOCAB = (1536, 16, 8192) if TINY else (16384, 1536, 151936)


def peak_gib(action: Callable[[], None]) -> float:
    def resident(field: str) -> int:
        return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    work.free_memory()
    if work.ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's own high-water mark
    before = torch.cuda.memory_allocated() if work.ON_GPU else resident("VmRSS")
    action()
    return ((torch.cuda.max_memory_allocated() if work.ON_GPU else resident("VmHWM")) - before) / 2**30


def run(args: Namespace, scratch: Path) -> dict:
    work.start_learner_process()
    from megatron.core import parallel_state

    from benchmarks.stock import response_logprobs

    parallel_state.initialize_model_parallel()
    with torch.device(work.DEVICE):
        hidden = torch.randn(TOKENS, HIDDEN, dtype=torch.bfloat16, requires_grad=True)
        weight = (torch.randn(VOCAB, HIDDEN, dtype=torch.bfloat16) * 0.02).requires_grad_()
        vars(weight)["main_grad"] = torch.ones(VOCAB, HIDDEN)
        positions = torch.arange(TOKENS // 3, TOKENS)
        targets = torch.randint(VOCAB, positions.shape)
    head = Head(VOCAB, parallel_state.get_tensor_model_parallel_group(), hidden.device)

    def ours() -> None:
        chosen = hidden.index_select(0, positions)
        scores = head(chosen, weight, targets, 1.0, lambda logprobs, _: torch.ones_like(logprobs))
        assert scores.hidden_grad is not None
        stand_in_loss(chosen, weight, scores.hidden_grad).backward()
        hidden.grad = weight.grad = None

    def stock() -> None:
        response_logprobs(hidden @ weight.T, positions, targets).sum().backward()

    figures = {"ours_gib": peak_gib(ours), "stock_gib": peak_gib(stock)}
    return {"hardware": work.HARDWARE, "share_of_stock": figures["ours_gib"] / figures["stock_gib"]} | figures
