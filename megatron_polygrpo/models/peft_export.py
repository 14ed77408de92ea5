"""A LoRA checkpoint's adapters, as a folder that PEFT loads with nothing else to do."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from megatron_polygrpo.base.files import staged_folder, write_json
from megatron_polygrpo.base.run_folder import STAMP
from megatron_polygrpo.models.checkpoint_format import Checkpoint
from megatron_polygrpo.models.hf_folder import write_shard
from megatron_polygrpo.models.locate import Model, provenance, read_tokenizer_files, write_side_files
from megatron_polygrpo.models.lora import PEFT_PREFIX, CheckpointAdapters, Pair, PeftAdapters
from megatron_polygrpo.models.manifest import read_sound_manifest
from megatron_polygrpo.models.peft_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from megatron_polygrpo.models.sources import models_read, open_weights
from megatron_polygrpo.models.weight_map import weight_map


def write_adapter(model: Model, out: Path, exported_base: Path) -> None:
    """PEFT adds one adapter to a Hugging Face model, so the adapters of earlier stages are joined to this one.

    Where the model under them is a checkpoint, the adapter names `exported_base`, which is to hold that.
    """
    *adapted, root = models_read(model)
    stages = [_adapters_of(each) for each in reversed(adapted)]
    found = {
        source.removesuffix(".weight"): [pair for stage in stages if (pair := stage.pair(weight, source))]
        for weight in weight_map(model.arch)
        for source in weight.sources
    }
    for stage in stages:
        stage.verify()
    rank = max(sum(len(pair.down) for pair in pairs) for pairs in found.values())
    joined = {name: pairs[0] if len(stages) == 1 else _joined(pairs, rank) for name, pairs in found.items() if pairs}

    config: dict[str, Any] = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_dropout": 0.0}
    config["lora_alpha"] = read_sound_manifest(model.folder)["lora"]["alpha"] if len(stages) == 1 else rank
    config["base_model_name_or_path"] = str(exported_base.absolute()) if root.is_checkpoint else root.name
    config["revision"] = root.revision
    config["target_modules"] = sorted({name.split(".")[-1] for name in joined})
    if root.arch.has_vision_tower:
        joined = {name.replace("model.", "model.language_model.", 1): pair for name, pair in joined.items()}
        config["target_modules"] = rf".*language_model.*\.({'|'.join(config['target_modules'])})"
    tensors = {
        f"{PEFT_PREFIX}{name}.lora_{part}.weight": matrix
        for name, pair in joined.items()
        for part, matrix in (("A", pair.down), ("B", pair.up))
    }
    with staged_folder(out) as folder:
        write_shard(folder / ADAPTER_WEIGHTS, tensors)
        if (tokenizer := read_tokenizer_files(model)) != read_tokenizer_files(root):
            write_side_files(folder, tokenizer)
        write_json(folder / ADAPTER_CONFIG, config)
        write_json(folder / STAMP, provenance(model.folder))


def _adapters_of(model: Model) -> CheckpointAdapters | PeftAdapters:
    if model.base:
        return PeftAdapters(model.folder, model.arch, open_weights(model.base, sampling=True))
    return CheckpointAdapters(Checkpoint(model.folder, model.arch))


def _joined(pairs: list[Pair], rank: int) -> Pair:
    """Their sum, as one pair of this rank."""
    down = torch.cat([pair.down.float() for pair in pairs])
    up = torch.cat([pair.up.float() * pair.scale for pair in pairs], 1)
    spare = rank - len(down)
    return Pair(F.pad(down, (0, 0, 0, spare)), F.pad(up, (0, spare)), 1.0)
