"""What a learner on a GPU does before its first step."""

import os
import subprocess
import sys
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

from megatron_polygrpo.base.errors import RunError
from megatron_polygrpo.config.reading import apply_overrides
from megatron_polygrpo.config.resolve import resolve_auto
from megatron_polygrpo.config.settings import Config, TrainConfig
from megatron_polygrpo.distributed.network import LOOPBACK, listening_store, use_interface_of
from megatron_polygrpo.distributed.ranks import Ranks, join_ranks
from megatron_polygrpo.learner import runtime
from megatron_polygrpo.models.locate import locate_model
from megatron_polygrpo.models.sources import open_weights
from megatron_polygrpo.rollout.embedded import EmbeddedSampler
from tests import tiny


@pytest.mark.gpu(card="h100")
def test_an_fp8_run_is_checked_at_bf16s_limit_as_it_starts_and_ranks_wait_long(tmp_path):
    for seed in range(3):
        tiny.make_model(tmp_path / str(seed), seed=seed, **tiny.GPU_SHAPE)
    subprocess.run(
        [sys.executable, "-m", "tests.gpu.test_start_up", tmp_path], cwd=Path(__file__).parents[2], check=True
    )


def check(folder):
    from megatron_polygrpo.learner.learner import Learner
    from megatron_polygrpo.learner.state import LearnerState
    from megatron_polygrpo.training.weight_sync import PROBE, WeightSync

    config, model = (
        apply_overrides(Config(), ["train.precision=fp8", "rollout.backend=embedded"]),
        locate_model(str(folder)),
    )
    resolve_auto(config, "cuda")
    state = LearnerState(Learner(config, model.arch, open_weights(model)))
    state.load(open_weights(model))
    with closing(EmbeddedSampler(config, folder, [258])) as sampler:
        weight_sync = WeightSync(state, sampler, Ranks(), list(PROBE.encode()))
        weight_sync.verify_weight_sync("first")
        # The sampler's temperature is wrong by so little that FP8's own limit would pass it.
        submit = sampler.submit
        sampler.submit = lambda groups, temperature, length: submit(groups, 0.85 * temperature, length)
        with pytest.raises(RunError, match=r"by 0\.[1-4].* bf16 explains at most"):
            weight_sync.verify_weight_sync("second")


if __name__ == "__main__":
    runtime.prepare("cuda", TrainConfig())
    use_interface_of(LOOPBACK)
    store = listening_store(LOOPBACK)
    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    os.environ |= {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(store.port)}
    join_ranks("cuda")
    for folder in sorted(Path(sys.argv[1]).iterdir()):
        check(folder)

    from megatron.core import parallel_state

    for group in (dist.group.WORLD, parallel_state.get_tensor_model_parallel_group()):
        assert group._get_backend(group._device_types[0]).options._timeout >= timedelta(hours=1)
    dist.destroy_process_group()
