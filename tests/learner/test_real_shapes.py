"""Every stage of each real model, built on the meta device, has the tensors that Transformers gives that model."""

import subprocess
import sys

import torch
import torch.distributed as dist

from megatron_polygrpo.config.reading import apply_overrides
from megatron_polygrpo.config.settings import Config, TrainConfig
from megatron_polygrpo.learner import runtime
from megatron_polygrpo.models.architecture import read_architecture
from megatron_polygrpo.models.locate import shipped_shape
from megatron_polygrpo.planning.memory import learner_memory

LAYOUTS = {"Qwen2.5-72B-Instruct": (8, 4, 0), "Qwen2.5-7B-Instruct": (2, 1, 32)}
LAYOUTS |= {f"Qwen3-{size}": (2, 1, 0) for size in ("0.6B", "1.7B", "4B", "8B", "14B")} | {"Qwen3-32B": (8, 2, 16)}
LAYOUTS = {f"Qwen/{name}": layout for name, layout in LAYOUTS.items()}
LAYOUTS |= {"google/gemma-3-4b-it": (1, 1, 0), "google/gemma-3-27b-it": (8, 1, 0)}


def test_names_shapes_and_bytes_are_right():
    subprocess.run([sys.executable, __file__], check=True)


def check(name, tp, pp, lora_rank):
    from megatron.core import parallel_state
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from transformers import AutoConfig, AutoModelForCausalLM

    from megatron_polygrpo.learner.model import build_model, mapped_parameters

    settings = [f"parallel.tp={tp}", f"parallel.pp={pp}", f"train.lora_rank={lora_rank}", "train.precision=bf16"]
    config, folder = apply_overrides(Config(), [*settings, "run.device=cpu"]), shipped_shape(name)
    arch, sources = read_architecture(folder), {}
    for stage in range(pp):
        dist.init_process_group("fake", store=FakeStore(), rank=stage * tp, world_size=tp * pp)
        parallel_state.initialize_model_parallel(tp, pp, create_gloo_process_groups=False)
        with torch.device("meta"):
            model = build_model(config, arch)
        assert all(parameter.is_meta for parameter in model.parameters())
        for weight, _ in mapped_parameters(model, config, arch):
            sources |= {source: shape for source, shape in weight.sources.items() if "lora" not in source}
        assert sum(p.nbytes for p in model.parameters()) == learner_memory(config, arch, stage).weights
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder).get_text_config())
    assert sources == {source: parameter.shape for source, parameter in theirs.named_parameters()}, name


if __name__ == "__main__":
    runtime.prepare("cpu", TrainConfig())
    for name, layout in LAYOUTS.items():
        check(name, *layout)
