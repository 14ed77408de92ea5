"""What a GPU runs compiled, compiled for the CPU. It runs twice, since torch's cache on disk outlives a process."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from megatron_polygrpo.data.scripts import script_masks
from megatron_polygrpo.learner.head import Head


def relative_error(ours, theirs):
    return (ours - theirs).norm() / theirs.norm()


def check_head(temperatures):
    alone = SimpleNamespace(rank=lambda: 0, size=lambda: 1)
    masks, first_states = script_masks(["ru"], [bytes([n % 256]) for n in range(272)], [271])
    within = masks.after(first_states["ru"], "д".encode())
    head = Head(272, alone, torch.device("cuda"), masks)  # only decides to compile; the tensors stay on the CPU
    for number, temperature in enumerate(temperatures):
        hidden = torch.randn(9 + 20 * number, 64).bfloat16().float().requires_grad_()
        weight, targets = (torch.randn(272, 64) * 0.2).bfloat16(), torch.randint(272, (len(hidden),))
        weight.main_grad = torch.zeros(272, 64)
        states = [within * (row % 2) for row in range(len(hidden))]  # every other row is free
        targets[1::2] = ord("7")
        allowed = torch.stack([torch.tensor(masks.allowed(state)) for state in states])
        whole = (hidden @ weight.float().T / temperature).masked_fill(~allowed, -torch.inf).log_softmax(1)
        expected = whole[range(len(hidden)), targets]
        expected.sum().backward()
        output = head(
            hidden.bfloat16(), weight, targets, temperature, lambda logprobs, _: torch.ones_like(logprobs), states
        )
        assert relative_error(output.logprobs, expected.detach()) < 0.01, temperature
        assert relative_error(output.entropy, torch.special.entr(whole.exp()).sum(1).detach()) < 0.01, temperature
        assert relative_error(output.hidden_grad, hidden.grad) < 0.03, temperature


def check_megatrons_swiglu():
    from megatron.core.fusions.fused_bias_swiglu import swiglu, swiglu_back

    inputs, grad = torch.randn(24, 64, requires_grad=True), torch.randn(24, 32)
    expected = torch.nn.functional.silu(inputs[:, :32]) * inputs[:, 32:]
    expected.backward(grad)
    torch.testing.assert_close((swiglu(inputs.detach()), swiglu_back(grad, inputs.detach())), (expected, inputs.grad))


def test_the_compiled_head_is_right_at_each_temperature_with_a_cold_and_a_warm_cache(tmp_path):
    def run(*temperatures):
        command = [sys.executable, "-m", "tests.learner.test_compiled", *temperatures]
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        output = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2], text=True)
        return [int(count) for count in output.split()[-2:]]

    (compiled, cached), (compiled_again, cached_again) = run("1.0", "0.7", "1.3"), run("0.6", "1.0")
    assert compiled >= 4 and not cached and cached_again >= 4 and not compiled_again


if __name__ == "__main__":
    from torch._dynamo.utils import counters

    torch.manual_seed(0)
    check_head(map(float, sys.argv[1:]))
    check_megatrons_swiglu()
    print(counters["inductor"]["fxgraph_cache_miss"], counters["inductor"]["fxgraph_cache_hit"])
