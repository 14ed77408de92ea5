import os
import subprocess
import sys

import pytest

from megatron_polygrpo.base.logs import NO_PROGRESS_BARS
from megatron_polygrpo.config.reading import apply_overrides
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.distributed.environment import learner_environment, server_environment

GIVEN = {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64,expandable_segments:True", "HOME": "/home/me"}


def test_a_server_gets_none_of_the_learners_cuda_settings():
    learner = learner_environment(apply_overrides(Config(), ["rollout.placement=separate"]), GIVEN | {"RANK": "0"})
    assert learner["CUDA_DEVICE_MAX_CONNECTIONS"] == "1" and learner.items() >= GIVEN.items()
    cleaned = {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64", "NCCL_CUMEM_ENABLE": "0", "TORCH_DIST_USE_NCCL2": "0"}
    assert server_environment(learner) == GIVEN | cleaned | NO_PROGRESS_BARS


def test_a_learner_that_shares_its_gpu_has_no_expandable_segments():
    assert learner_environment(Config(), GIVEN)["PYTORCH_CUDA_ALLOC_CONF"] == "max_split_size_mb:64"


@pytest.mark.parametrize("setting", ["rollout.placement=separate", "rollout.urls=http://host:1"])
def test_both_ends_of_a_broadcast_agree_on_cumem(setting):
    config = apply_overrides(Config(), [setting])
    assert learner_environment(config, {})["NCCL_CUMEM_ENABLE"] == "0"
    assert server_environment(learner_environment(config, {"NCCL_CUMEM_ENABLE": "1"}))["NCCL_CUMEM_ENABLE"] == "1"


OLD_BACKEND = """
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
c10d._register_builtin_nccl_backend()
assert dist.Backend._plugins["NCCL"].creator_fn is c10d._create_nccl_process_group
assert not issubclass(dist.ProcessGroupNCCL, c10d.ProcessGroupNCCL2)  # the broadcast makes its group of this class
"""


def test_the_learners_groups_are_of_the_nccl_backend_that_sglang_uses():
    environment = learner_environment(Config(), os.environ | {"TORCH_DIST_USE_NCCL2": "1"})
    subprocess.run([sys.executable, "-c", OLD_BACKEND], env=environment, check=True)
