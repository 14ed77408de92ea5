"""LoRA outside the learner: new adapters, stored ones, and the weights with them merged."""

from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from megatron_polygrpo.base.errors import UserError, require
from megatron_polygrpo.base.seeds import derive_seed
from megatron_polygrpo.models.architecture import Architecture
from megatron_polygrpo.models.checkpoint_format import Checkpoint
from megatron_polygrpo.models.hf_folder import HfFolder, text_name
from megatron_polygrpo.models.locate import Model
from megatron_polygrpo.models.peft_config import ADAPTER_WEIGHTS, REMEDY, adapter_scale, read_adapter_config
from megatron_polygrpo.models.pieces import Box, Piece, read_tensor
from megatron_polygrpo.models.weight_map import Weight, adapters_of, trained_weights, weight_map

PEFT_PREFIX = "base_model.model."


class Pair(NamedTuple):
    """One projection's adapter, which adds `scale` x `up` x `down` to it."""

    down: Tensor
    up: Tensor
    scale: float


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


class CheckpointAdapters:
    """Those of a LoRA run's checkpoint."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.rank = checkpoint.manifest["lora"]["rank"]
        self.scale = checkpoint.manifest["lora"]["alpha"] / self.rank
        self.dtype = checkpoint.dtype
        self.verify = checkpoint.verify

    def pair(self, weight: Weight, source: str) -> Pair | None:
        place = list(weight.sources).index(source)
        matrices = [
            read_tensor(self.checkpoint, adapter, list(adapter.sources)[place], self.dtype(weight))
            for adapter in adapters_of(weight, self.rank)
        ]
        return Pair(matrices[0], matrices[1], self.scale) if matrices else None


class PeftAdapters:
    """Those of a PEFT folder, checked against the model. Merged, they leave its dtype as it is."""

    def __init__(self, folder: Path, arch: Architecture, base: HfFolder | Checkpoint | Merged) -> None:
        self.dtype = base.dtype
        self.pairs: dict[str, Pair] = {}
        path, config = folder / ADAPTER_WEIGHTS, read_adapter_config(folder)
        try:
            tensors = {name.removeprefix(PEFT_PREFIX): tensor for name, tensor in load_file(path).items()}
        except (FileNotFoundError, SafetensorError) as error:
            raise UserError(f"{path} is missing or damaged ({error}). Save the adapter again.") from None
        shapes = {name: shape for w in weight_map(arch) if adapters_of(w, 1) for name, shape in w.sources.items()}
        for name in tensors:
            module = name.rpartition(".lora_")[0]
            source = text_name(f"{module}.weight") if arch.has_vision_tower else f"{module}.weight"
            if source is None:
                continue
            down, up = (tensors.get(f"{module}.lora_{part}.weight") for part in "AB")
            if source not in shapes or down is None or up is None or not name.endswith(("A.weight", "B.weight")):
                raise UserError(f"{path} holds {name}, which is not of a LoRA pair on a layer's projection. {REMEDY}")
            require(
                (up.shape, down.shape) == ((shapes[source][0], len(down)), (len(down), shapes[source][1])),
                f"{path}: {name} does not fit its base model's matrix, of shape {shapes[source]}.",
            )
            self.pairs[source] = Pair(down, up, adapter_scale(config, module, len(down)))
        require(bool(self.pairs), f"{path} holds no adapter for the text model.")

    def pair(self, weight: Weight, source: str) -> Pair | None:
        return self.pairs.get(source)

    def verify(self) -> None:
        """Safetensors have no checksums."""


class Merged:
    """A `WeightSource` of a whole model: a base, with adapters added."""

    def __init__(
        self,
        adapters: CheckpointAdapters | PeftAdapters,
        base: HfFolder | Checkpoint | Merged,
        base_model: Model,
        stochastic: bool = True,
    ) -> None:
        """Without `stochastic` it rounds to the nearest value, as it did for adapters trained on top of it by 0.2.0."""
        self.adapters = adapters
        self.base = base
        self.base_model = base_model
        self.stochastic = stochastic
        self.weights = {weight.name: weight for weight in weight_map(base_model.arch)}
        self._pair = lru_cache(maxsize=4)(lambda name, source: adapters.pair(self.weights[name], source))

    def dtype(self, weight: Weight) -> torch.dtype:
        return self.adapters.dtype(weight)

    def fill(self, piece: Piece) -> None:
        weight = self.weights[piece.megatron.name]
        values = torch.empty(piece.view.shape, dtype=self.dtype(weight))
        self.base.fill(piece._replace(view=values))
        if pair := self._pair(weight.name, piece.hf.name):
            rows, columns = piece.hf.slices
            # In fp64, so that a row alone rounds as it does in the whole matrix: fingerprints depend on that.
            exact = values.double().addmm_(pair.up[rows].double(), pair.down[:, columns].double(), alpha=pair.scale)
            shape = weight.sources[piece.hf.name]
            values = round_merged(exact, values.dtype, piece.hf, shape) if self.stochastic else exact.to(values.dtype)
        piece.view.copy_(values)

    def verify(self) -> None:
        self.adapters.verify()
        self.base.verify()
