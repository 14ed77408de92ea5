"""LoRA outside the learner: new adapters, a checkpoint's merged weights, and PEFT's folder."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from megatron_polygrpo.base.files import staged_folder, write_json
from megatron_polygrpo.base.run_folder import STAMP
from megatron_polygrpo.base.seeds import derive_seed
from megatron_polygrpo.models.architecture import Architecture
from megatron_polygrpo.models.checkpoint_format import Checkpoint
from megatron_polygrpo.models.hf_folder import HfFolder, write_shard
from megatron_polygrpo.models.locate import Model, provenance
from megatron_polygrpo.models.pieces import Box, Piece, read_tensor
from megatron_polygrpo.models.weight_map import Weight, adapters_of, trained_weights, weight_map


class FreshAdapters:
    """A `WeightSource` of adapters that change nothing yet, drawn as PEFT draws them, and the same in any layout."""

    def __init__(self, arch: Architecture, rank: int, seed: int) -> None:
        self.seed = seed
        self.shapes = {name: shape for weight in trained_weights(arch, rank) for name, shape in weight.sources.items()}

    def fill(self, piece: Piece) -> None:
        name, shape = piece.hf.name, self.shapes[piece.hf.name]
        if ".lora_B." in name:
            piece.view.zero_()
            return
        generator, bound = torch.Generator().manual_seed(derive_seed("lora", self.seed, name)), shape[1] ** -0.5
        piece.view.copy_(torch.empty(shape).uniform_(-bound, bound, generator=generator)[piece.hf.slices])

    def verify(self) -> None:
        """Nothing is read."""


@lru_cache(maxsize=4096)
def _dither(source: str, axis: int, length: int) -> Tensor:
    """16 random bits for each row or column. NumPy promises never to change RandomState's stream."""
    generator = np.random.RandomState(derive_seed("dither", source, axis) % 2**32)
    return torch.from_numpy(generator.randint(2**16, size=length, dtype=np.int32))


def round_merged(exact: Tensor, dtype: torch.dtype, box: Box, shape: tuple[int, ...]) -> Tensor:
    """Rounds a box of a merged matrix of this shape.

    At usual rates most of an adapter's change is under half a BF16 step, so rounding to the nearest value would undo
    it. This rounds up with a chance in proportion, which keeps the change on average. The chance is drawn from the
    value's place, so every layout, sampler and export gets the same model.
    """
    if dtype != torch.bfloat16:
        return exact.to(dtype)
    rows, columns = (_dither(box.name, axis, shape[axis])[box.slices[axis]].to(exact.device) for axis in (0, 1))
    bits = (rows[:, None] + columns).bitwise_and_(0xFFFF)  # any two of these are independent
    bits += exact.float().view(torch.int32)
    return bits.bitwise_and_(-0x10000).view(torch.float32).to(dtype)


class Merged:
    """A `WeightSource` of a LoRA checkpoint's whole model: its base, with the adapters added."""

    def __init__(
        self, adapters: Checkpoint, base: HfFolder | Checkpoint | Merged, arch: Architecture, stochastic: bool = True
    ) -> None:
        """Without `stochastic` it rounds to the nearest value, as it did for adapters trained on top of it by 0.2.0."""
        self.adapters = adapters
        self.base = base
        self.manifest = adapters.manifest
        self.stochastic = stochastic
        self.rank = self.manifest["lora"]["rank"]
        self.scale = self.manifest["lora"]["alpha"] / self.rank
        self.weights = {weight.name: weight for weight in weight_map(arch)}
        self._pair = lru_cache(maxsize=4)(self._read_pair)

    def dtype(self, weight: Weight) -> torch.dtype:
        return self.adapters.dtype(weight)

    def fill(self, piece: Piece) -> None:
        weight = self.weights[piece.megatron.name]
        values = torch.empty(piece.view.shape, dtype=self.dtype(weight))
        self.base.fill(piece._replace(view=values))
        if adapters_of(weight, self.rank):
            (down, up), (rows, columns) = self._pair(weight.name, piece.hf.name), piece.hf.slices
            # In fp64, so that a row alone rounds as it does in the whole matrix: fingerprints depend on that.
            exact = values.double().addmm_(up[rows], down[:, columns], alpha=self.scale)
            shape = weight.sources[piece.hf.name]
            values = round_merged(exact, values.dtype, piece.hf, shape) if self.stochastic else exact.to(values.dtype)
        piece.view.copy_(values)

    def verify(self) -> None:
        self.adapters.verify()
        self.base.verify()

    def _read_pair(self, name: str, source: str) -> list[Tensor]:
        weight = self.weights[name]
        place = list(weight.sources).index(source)
        return [
            read_tensor(self.adapters, adapter, list(adapter.sources)[place], self.dtype(weight)).double()
            for adapter in adapters_of(weight, self.rank)
        ]


def write_adapter(model: Model, out: Path) -> None:
    """A LoRA checkpoint's adapters, as a folder that PEFT loads."""
    checkpoint = Checkpoint(model.folder, model.arch)
    lora = checkpoint.manifest["lora"]
    tensors = {
        f"base_model.model.{name}": read_tensor(checkpoint, weight, name, checkpoint.dtype(weight))
        for weight in trained_weights(model.arch, lora["rank"])
        for name in weight.sources
    }
    checkpoint.verify()
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": lora["rank"], "lora_alpha": lora["alpha"]}
    config |= {"base_model_name_or_path": lora["base"], "revision": lora["revision"], "lora_dropout": 0.0}
    config["target_modules"] = sorted({name.split(".")[-3] for name in tensors})
    with staged_folder(out) as folder:
        write_shard(folder / "adapter_model.safetensors", tensors)
        write_json(folder / "adapter_config.json", config)
        write_json(folder / STAMP, provenance(model.folder))
