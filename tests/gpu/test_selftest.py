"""`polygrpo selftest` on GPUs, with a real SGLang server. It checks parity, weight sync, resuming and leaks."""

import pytest

from tests import tiny
from tests.sglang_envs import gpu_sglang_settings


def selftest(folder, simulated, *settings):
    extra = gpu_sglang_settings(simulated)
    output = tiny.polygrpo("selftest", "qwen2.5-0.5b", "rollout.temperature=0.7", *settings, *extra, cwd=folder).stdout
    print(output)
    passed = [line[8:21].strip() for line in output.splitlines() if line.startswith("ok")]
    assert passed == ["Training", "Log-probs", "Gradients", "Weight sync", "Resume", "Memory"]
    assert "torch 2." in output and not list((folder / "runs").iterdir())


@pytest.mark.slow
@pytest.mark.gpu(count=2)
def test_a_rank_with_no_server_on_its_gpu_leaks_nothing(tmp_path, simulated):
    """The server asks for most of the card, so the optimizer and the reference leave it at each step too."""
    selftest(tmp_path, simulated, "parallel.dp=2", "rollout.replicas=1", "rollout.memory_fraction=0.9")


@pytest.mark.slow
@pytest.mark.gpu(card="h100")
def test_fp8_on_a_shared_card(tmp_path, simulated):
    selftest(tmp_path, simulated, "train.precision=fp8", "rollout.memory_fraction=0.9")
