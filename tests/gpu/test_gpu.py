"""Whole runs on a GPU, real or simulated: `tools/test -m gpu`.

POLYGRPO_TEST_SETTINGS adds overrides to the runs, such as another rollout.python or attention back end.
"""

import json
import os
import subprocess
import sys

import pytest
import torch

from megatron_polygrpo.config.settings import TrainConfig
from megatron_polygrpo.learner import runtime
from tests import tiny
from tests.gpu.cards import ROOT
from tests.learner.cases import relative_error
from tests.sglang_envs import gpu_sglang_settings, sglang_python

QWEN_1_5B = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "vocab_size": 151936}
QWEN_1_5B |= {
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tied": True,
    "spread": 0.02,
    "dtype": torch.bfloat16,
}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    return tiny.make_task(folder, tiny.make_model(folder / "model", **QWEN_1_5B))


@pytest.mark.gpu(card="h100", only="real")
@pytest.mark.parametrize(("precision", "gap"), [("bf16", 0.1), ("fp8", 0.4)])
def test_trains_with_sglang_on_the_same_gpu(large, tmp_path, precision, gap, simulated):
    (tmp_path / "odd.py").write_text(
        "def odd(problem, response):\n    return float(response.completion.tokens[0] % 2)\n"
    )
    settings = ["run.device=cuda", f"train.precision={precision}", "train.lr=1e-5", f"run.dir={tmp_path / 'run'}"]
    settings += ["rollout.backend=sglang", f"reward.custom={tmp_path / 'odd.py'}:odd"]
    extra = gpu_sglang_settings(simulated)
    tiny.polygrpo("train", large, *settings, *extra)
    steps = tiny.metrics(tmp_path / "run")
    assert len(steps) == 4 and steps[0]["kl"] == 0 and all(step["sampler_gap"] < gap for step in steps)


@pytest.mark.gpu(only="real")
def test_bf16_agrees_with_transformers_at_full_size_and_with_the_planned_memory(large, tmp_path):
    """The embedded sampler is Transformers, so the gap is the difference between the two."""
    settings = ["run.device=cuda", f"run.dir={tmp_path}", "train.steps=2", "train.tied_keep=1", "rollout.concurrency=5"]
    settings += ["train.micro_batch_tokens=8192", "rollout.max_new_tokens=380", "rollout.max_prompt_tokens=64"]
    tiny.polygrpo("train", large, *settings)
    assert all(step["sampler_gap"] < 0.1 for step in tiny.metrics(tmp_path))
    plan = json.loads(tiny.polygrpo("plan", large, *settings, "--json").stdout)
    planned = plan["peak_gib_per_gpu"] - plan["learner_gib"]["overhead"]
    assert tiny.metrics(tmp_path)[-1]["gpu_peak_gib"] == pytest.approx(planned, rel=0.1)


@pytest.mark.gpu
def test_a_checkpoint_moves_between_cpu_and_gpu(tmp_path):
    toy = tiny.make_task(tmp_path, tiny.make_model(tmp_path / "model", **tiny.GPU_SHAPE))
    for steps, device in enumerate(["cpu", "cuda", "cpu"], 1):
        tiny.polygrpo("train", toy, f"run.dir={tmp_path / 'run'}", f"run.device={device}", f"train.steps={steps}")
    assert [step["kl"] > 0 for step in tiny.metrics(tmp_path / "run")] == [False, True, True]


@pytest.mark.gpu(card="h100")
def test_a_run_stops_where_attention_would_not_be_fused(tmp_path):
    shape = tiny.GPU_SHAPE | {"head_dim": 36}  # cuDNN needs a multiple of 8
    toy = tiny.make_task(tmp_path, tiny.make_model(tmp_path / "model", "llama", **shape))
    assert "no fused attention" in tiny.polygrpo("train", toy, "run.device=cuda", cwd=tmp_path, status=1).stderr


@pytest.mark.gpu(card="a100")
def test_doctor_fails_where_a_recipe_cannot_run():
    settings = ["qwen2.5-0.5b", f"rollout.python={sglang_python()}"]
    assert "problem" not in tiny.polygrpo("doctor", *settings).stdout
    broken = os.environ | {"CUDA_HOME": "/nowhere"}
    output = tiny.polygrpo(
        "doctor", "qwen2.5-0.5b", "train.precision=fp8", "rollout.python=false", status=1, env=broken
    ).stdout
    assert [line.split()[1] for line in output.splitlines() if line.startswith("problem")] == ["GPUs", "SGLang", "nvcc"]


@pytest.mark.gpu(only="real")
def test_the_attention_of_older_cards_is_causal_within_each_sequence():
    """Any card can run that kernel, so an H100 tests it for an A100."""
    subprocess.run([sys.executable, "-m", "tests.gpu.test_gpu"], cwd=ROOT, check=True)


if __name__ == "__main__":
    runtime.prepare("cuda", TrainConfig())
    from megatron.core.packed_seq_params import PackedSeqParams

    from megatron_polygrpo.learner.cpu_layers import PackedAttention
    from megatron_polygrpo.learner.layers import FlashAttention

    ends = torch.tensor([0, 1, 300, 337, 512], dtype=torch.int32, device="cuda")
    packed, fused = PackedSeqParams("thd", ends, ends, max_seqlen_q=512), torch.randn(512, 9, 64, device="cuda")
    results = []
    for attention, dtype in ((FlashAttention(), torch.bfloat16), (PackedAttention(), torch.float32)):
        inputs = fused.bfloat16().to(dtype).requires_grad_()
        output = attention(*inputs.split([7, 1, 1], 1), None, packed_seq_params=packed)
        results.append([output.float(), torch.autograd.grad(output, inputs, fused[:, :7].to(dtype))[0].float()])
    assert all(relative_error(ours, right) < 0.02 for ours, right in zip(*results, strict=True))
