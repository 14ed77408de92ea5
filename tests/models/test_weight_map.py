import math

import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from megatron_polygrpo.models.architecture import Architecture, read_architecture
from megatron_polygrpo.models.checksum import checksum
from megatron_polygrpo.models.families import FAMILIES
from megatron_polygrpo.models.pieces import buckets, pieces
from megatron_polygrpo.models.weight_map import weight_map
from tests.shared import DATA, needs_data


@st.composite
def layouts(draw):
    tp, small = draw(st.sampled_from([1, 2, 4])), st.integers(1, 3)
    kv_heads = tp * draw(small)
    shape = (draw(small) * 2, tp * draw(small), kv_heads * draw(small), kv_heads, draw(small), draw(st.integers(1, 13)))
    return Architecture(draw(st.sampled_from(list(FAMILIES))), 1, *shape, 64, 1e-6, (), draw(st.booleans())), tp


@given(layouts(), st.randoms())
def test_any_cut_of_any_shards_covers_each_element_once_in_both_forms(layout, rng):
    arch, tp = layout
    for weight in weight_map(arch):
        sizes = [math.prod(shape) for shape in weight.sources.values()]
        numbers = torch.arange(1, sum(sizes) + 1).split(sizes)
        hf = {name: part.view(shape) for (name, shape), part in zip(weight.sources.items(), numbers, strict=True)}
        fused = torch.cat([part.unflatten(0, (weight.groups, -1)) for part in hf.values()], 1).flatten(0, 1)
        seen = torch.zeros_like(fused)
        for rank in range(1 if weight.split is None else tp):
            shard = torch.zeros(weight.shard_shape(tp), dtype=torch.long)
            cuts = [0, *sorted(rng.randint(0, shard.numel()) for _ in range(3)), shard.numel()]
            for start, end in zip(cuts, cuts[1:], strict=False):
                for piece in pieces(weight, shard.view(-1)[start:end], rank, tp, start):
                    piece.view.copy_(hf[piece.hf.name][piece.hf.slices])
                    seen[piece.megatron.slices] += piece.view
            if "fc1.weight" in weight.name:
                assert torch.equal(shard, torch.cat([part.chunk(tp)[rank] for part in hf.values()]))
        assert torch.equal(seen, fused)


@needs_data
def test_names_and_shapes_of_every_real_model():
    folders = [path.parent for path in DATA.glob("*/*/config.json")]
    assert len(folders) == 8
    for folder in folders:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
        arch = read_architecture(folder)
        ours = {name: shape for weight in weight_map(arch) for name, shape in weight.sources.items()}
        assert ours == {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
        assert arch.attention[0].rope.base == model.config.rope_parameters["rope_theta"]


@given(st.lists(st.integers(1, 20), max_size=20), st.integers(1, 30))
def test_buckets_keep_the_order_and_the_limit(lengths, limit):
    sizes = {str(index): length for index, length in enumerate(lengths)}
    runs = buckets(sizes, limit)
    assert [name for run in runs for name in run] == list(sizes)
    assert all(len(run) == 1 or sum(sizes[name] for name in run) <= limit for run in runs)


def test_the_checksum_sees_steps_that_cancel_in_a_sum():
    tensor = torch.ones(300_000, dtype=torch.bfloat16)
    sums = {checksum(tensor)}
    for up, down in [(0, 2), (2, 0), (1, 3), (0, 2 << 17)]:
        changed = tensor.clone()
        changed.view(torch.int16)[up] += 1
        changed.view(torch.int16)[down] -= 1
        sums.add(checksum(changed))
    assert len(sums) == 5 and checksum(tensor.clone()) in sums
