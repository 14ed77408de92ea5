"""The learner's bytes on the GPU, against the plan: at their peak, and asleep."""

import gc
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from megatron_polygrpo.base.records import Chunk, Sample
from megatron_polygrpo.config.reading import apply_overrides
from megatron_polygrpo.config.resolve import gpu_bytes, resolve_auto
from megatron_polygrpo.config.settings import Config, TrainConfig
from megatron_polygrpo.distributed.network import LOOPBACK, use_interface_of
from megatron_polygrpo.learner import runtime
from megatron_polygrpo.models.locate import locate_model
from megatron_polygrpo.models.lora import FreshAdapters
from megatron_polygrpo.models.sources import open_weights
from megatron_polygrpo.planning.memory import learner_memory, offloaded
from tests import tiny


@pytest.mark.gpu
def test_the_peak_and_what_sleeping_frees_are_as_planned(tmp_path):
    model = tiny.make_model(tmp_path, **tiny.GPU_SHAPE | {"num_hidden_layers": 6, "intermediate_size": 1280})
    subprocess.run([sys.executable, "-m", "tests.gpu.test_memory", model], cwd=Path(__file__).parents[2], check=True)


def check_sleeping(model, parts, *settings):
    from megatron_polygrpo.learner.learner import Learner
    from megatron_polygrpo.learner.state import LearnerState

    config = apply_overrides(Config(), ["rollout.backend=sglang", *settings])
    resolve_auto(config, "cuda")
    state = LearnerState(Learner(config, model.arch, open_weights(model)))
    state.load(open_weights(model))
    planned, homes = learner_memory(config, model.arch, 0), set()
    sample = Sample(np.arange(9), np.arange(9), np.full(9, -5.0, np.float32), advantage=1.0)
    for step in (1, 2):
        state.learner.accumulate(Chunk([sample], last=True, on_policy=False))
        assert state.learner.update(step)["grad_norm"] > 0
        before = [piece.view.to("cpu", copy=True) for piece in state.optimizer_pieces(copies=False)]
        awake = torch.cuda.memory_allocated()
        state.sleep(offloaded(config, model.arch, gpu_bytes("cuda")))
        freed = planned.gradients + sum(getattr(planned, part) for part in parts)
        assert awake - torch.cuda.memory_allocated() == pytest.approx(freed, rel=0.03)
        homes.add(tuple(tensor.data_ptr() for copy in state.host_copies for tensor in copy.tensors))
        torch.testing.assert_close([piece.view.cpu() for piece in state.optimizer_pieces(copies=False)], before)
        state.wake()
        assert torch.cuda.memory_allocated() == pytest.approx(awake, rel=0.03)
        torch.testing.assert_close([piece.view.cpu() for piece in state.optimizer_pieces(copies=False)], before)
    assert len(homes) == 1, "each step took fresh host memory"


def check_peak(model, *settings):
    """A full micro-batch, whose groups share so much that attention has all the rows that it may."""
    from megatron_polygrpo.learner.learner import Learner
    from megatron_polygrpo.learner.state import LearnerState

    limits = ["train.micro_batch_tokens=2048", "rollout.max_new_tokens=64", "rollout.max_prompt_tokens=128"]
    config, rng = apply_overrides(Config(), [*limits, *settings]), np.random.default_rng(0)
    resolve_auto(config, "cuda")
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before, rank = torch.cuda.memory_allocated(), config.train.lora_rank
    state = LearnerState(Learner(config, model.arch, open_weights(model)))
    state.load(FreshAdapters(model.arch, rank, 0) if rank else open_weights(model))
    prompts = rng.integers(256, size=(6, 85))
    samples = [Sample(prompts[n // 5], rng.integers(256, size=51), np.zeros(51), 1.0, group=n // 5) for n in range(30)]
    state.learner.accumulate(Chunk(samples, last=True, on_policy=False))
    state.learner.update(1)
    planned = learner_memory(config, model.arch, 0)
    used, expected = torch.cuda.max_memory_allocated() - before, sum(planned) - planned.overhead
    print(f"{settings}: {used / 2**20:.1f} MiB at the peak; planned {expected / 2**20:.1f}")
    assert 0.7 * expected < used < 1.1 * expected


if __name__ == "__main__":
    runtime.prepare("cuda", TrainConfig())
    use_interface_of(LOOPBACK)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    check_sleeping(locate_model(sys.argv[1]), [])
    check_sleeping(locate_model(sys.argv[1]), ["reference", "optimizer"], "rollout.memory_fraction=0.99")
    for settings in ([], ["train.lora_rank=16"], ["train.lora_rank=16", "train.recompute=true"]):
        check_peak(locate_model(sys.argv[1]), *settings)
    dist.destroy_process_group()
