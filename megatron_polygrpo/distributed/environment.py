"""Each role's environment variables. CUDA reads them once, so the learner's are set before torch is imported."""

from collections.abc import Mapping

from megatron_polygrpo.base.logs import NO_PROGRESS_BARS
from megatron_polygrpo.config.settings import Config

ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_")


def learner_environment(config: Config, given: Mapping[str, str]) -> dict[str, str]:
    """`config` may still hold `auto`."""
    rollout = config.rollout
    defaults = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}  # Megatron orders its overlapped collectives by it
    # torch's new NCCL backend makes every group's buffers at once, used or not, and SGLang keeps the old one.
    given = {**given, "TORCH_DIST_USE_NCCL2": "0"}
    apart = bool(rollout.urls) or rollout.placement == "separate"
    if rollout.backend == "embedded":
        return defaults | given
    if apart:
        return defaults | {"NCCL_CUMEM_ENABLE": "0"} | given  # as in SGLang: both ends of a broadcast must agree
    return _without_expandable_segments(defaults | given)  # a server cannot map such memory


def server_environment(given: Mapping[str, str]) -> dict[str, str]:
    """What a server inherits of the learner's environment."""
    learners = (*RANK_VARIABLES, "NVTE_", "CUDA_DEVICE_MAX_CONNECTIONS")
    inherited = {name: value for name, value in given.items() if not name.startswith(learners)}
    return NO_PROGRESS_BARS | _without_expandable_segments(inherited)  # its memory saver refuses them


def _without_expandable_segments(environment: dict[str, str]) -> dict[str, str]:
    for name in environment.keys() & ALLOCATOR_VARIABLES:
        options = environment[name].split(",")
        environment[name] = ",".join(option for option in options if "expandable_segments" not in option)
    return environment
