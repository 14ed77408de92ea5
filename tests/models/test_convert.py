import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.models import convert
from megatron_polygrpo.models.checkpoint_format import write_boxes, write_index
from megatron_polygrpo.models.hf_folder import HfFolder
from megatron_polygrpo.models.locate import locate_model, read_side_files, write_side_files
from megatron_polygrpo.models.manifest import write_manifest
from megatron_polygrpo.models.pieces import pieces
from megatron_polygrpo.models.random_model import CHAT
from megatron_polygrpo.models.weight_map import weight_map
from tests import tiny


def tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def to_megatron(source, out, **options):
    convert.to_megatron(locate_model(str(source)), out, **options)
    return out


def to_hf(source, out, **options):
    convert.to_hf(locate_model(str(source)), out, **options)
    return out


@pytest.fixture
def model(tmp_path):
    return tiny.make_model(tmp_path / "model", dtype=torch.bfloat16, shard="60KB")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("kind", "tied"),
    [("qwen2", True), ("qwen2", False), ("llama", False), ("qwen3", True), ("mistral", False), ("gemma3_text", True)],
)
def test_the_round_trip_is_bit_exact_and_complete(tmp_path, monkeypatch, kind, tied, dtype):
    monkeypatch.setattr("megatron_polygrpo.models.hf_folder.SHARD_BYTES", 50_000)
    shape = {"rope_parameters": None, "head_dim": 8} if kind == "gemma3_text" else {}
    model = tiny.make_model(tmp_path / "model", kind, tied, dtype, shard="60KB", **shape)
    back = to_hf(to_megatron(model, tmp_path / "megatron"), tmp_path / "back")
    torch.testing.assert_close(tensors(back), tensors(model), rtol=0, atol=0)
    for name in ("config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"):
        assert (back / name).read_bytes() == (model / name).read_bytes()
    _, loading = AutoModelForCausalLM.from_pretrained(back, output_loading_info=True)
    assert not any(loading.values()) and AutoTokenizer.from_pretrained(back).chat_template == CHAT
    assert len(list(back.glob("*.safetensors"))) > 1 and not list(tmp_path.glob(".*"))
    assert len({path.stat().st_mode for path in back.iterdir()}) == 1


@pytest.mark.parametrize("names", ["as released", "as in memory"])
def test_of_a_model_with_a_vision_tower_the_text_model_comes_back_alone(tmp_path, names):
    model = tiny.make_model(tmp_path / "model", **tiny.GEMMA, vision=True)
    whole = AutoModelForCausalLM.from_pretrained(model)
    if names == "as in memory":
        whole.save_pretrained(model, save_original_format=False)
    assert any(name.startswith("language_model.") for name in tensors(model)) == (names == "as released")
    back = to_hf(to_megatron(model, tmp_path / "megatron"), tmp_path / "back")
    text, loading = AutoModelForCausalLM.from_pretrained(back, output_loading_info=True)
    assert type(text).__name__ == "Gemma3ForCausalLM" and not any(loading.values())
    assert text.config.eos_token_id == [258, 257]
    torch.testing.assert_close(text.model.state_dict(), whole.model.language_model.state_dict(), rtol=0, atol=0)
    ids = torch.arange(20)[None]
    assert torch.equal(text(ids).logits, whole(ids).logits)


@pytest.mark.parametrize("tp", [1, 2, 4])
def test_padded_shards_export_without_their_padding(model, tmp_path, tp):
    located, saved, stored = locate_model(str(model)), tmp_path / "saved", []
    source = HfFolder(model, located.arch)
    saved.mkdir()
    for rank in range(tp):
        weights = [weight for weight in weight_map(located.arch) if rank == 0 or weight.split is not None]
        shards = [(weight, torch.zeros(weight.shard_shape(tp), dtype=torch.bfloat16)) for weight in weights]
        mine = [piece for weight, shard in shards for piece in pieces(weight, shard, rank, tp)]
        for piece in mine:
            source.fill(piece)
        stored += write_boxes(saved / f"__{rank}_0.distcp", [(p.megatron, p.view.contiguous()) for p in mine])
    write_index(saved, stored, {})
    write_side_files(saved, read_side_files(located))
    torch.testing.assert_close(tensors(to_hf(saved, tmp_path / "back")), tensors(model), rtol=0, atol=0)


def test_megatrons_own_loader_reads_a_checkpoint(model, tmp_path):
    script = """if True:
        import sys, torch, torch.distributed as dist
        from megatron_polygrpo.learner import runtime
        from megatron_polygrpo.config.settings import Config
        runtime.prepare("cpu", Config().train)
        from megatron.core import dist_checkpointing, parallel_state
        from megatron_polygrpo.learner.model import build_model, load_weights, mapped_parameters
        from megatron_polygrpo.models.locate import locate_model
        from megatron_polygrpo.models.sources import open_weights
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        parallel_state.initialize_model_parallel()
        config, model = Config(), locate_model(sys.argv[1])
        config.run.device = "cpu"
        ours, theirs = build_model(config, model.arch), build_model(config, model.arch)
        load_weights(mapped_parameters(ours, config, model.arch), open_weights(model))
        wanted = {key: value for key, value in theirs.sharded_state_dict().items() if "_extra_state" not in key}
        loaded = dist_checkpointing.load(wanted, sys.argv[2])
        for name, parameter in ours.named_parameters():
            assert torch.equal(loaded[name], parameter), name
    """
    command = [sys.executable, "-c", script, model, to_megatron(model, tmp_path / "megatron")]
    subprocess.run(command, check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})


def rewrite(path, change):
    content = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(content), path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda shard: shard.unlink(), "00002-of.* is missing"),
        (lambda shard: os.truncate(shard, shard.stat().st_size - 1), "00002-of.* is truncated"),
        (lambda shard: shard.write_text("version https://git-lfs"), "00002-of.* is truncated or damaged"),
        (lambda shard: rewrite(shard, lambda t: {k: v.to(torch.int8) for k, v in t.items()}), "quantised"),
        (lambda shard: rewrite(shard, lambda t: t | {"score.weight": torch.ones(1)}), "holds score.weight"),
        (lambda shard: rewrite(shard, lambda t: {k: v[1:] for k, v in t.items()}), "config.json says"),
        (lambda shard: rewrite(shard, lambda t: dict(list(t.items())[1:])), "lack "),
        (lambda shard: (shard.parent / "model.safetensors.index.json").unlink(), "has neither"),
    ],
    ids=range(8),
)
def test_a_damaged_model_is_named(model, tmp_path, damage, message):
    damage(sorted(model.glob("*.safetensors"))[1])
    with pytest.raises(UserError, match=message):
        to_megatron(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_head_that_config_json_wrongly_calls_tied_is_refused(model, tmp_path):
    config = json.loads((model / "config.json").read_text()) | {"tie_word_embeddings": True}
    (model / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="lm_head.weight differs"):
        to_megatron(model, tmp_path / "out")


class Planted:
    def __reduce__(self):
        return print, ("ran",)


def plant_code(folder):
    (folder / ".metadata").write_bytes(pickle.dumps(Planted()))
    write_manifest(folder, {})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "__0_0.distcp").unlink(), "__0_0.distcp is missing"),
        (lambda folder: os.truncate(folder / "__0_0.distcp", 1000), "__0_0.distcp is truncated"),
        (lambda folder: os.truncate(folder / ".metadata", 100), ".metadata is missing or damaged"),
        (plant_code, "names builtins.print"),
        (lambda folder: (folder / "polygrpo.json").write_text('{"format": 9}'), "has format 9"),
    ],
    ids=range(5),
)
def test_a_damaged_checkpoint_is_named(model, tmp_path, damage, message):
    damage(to_megatron(model, tmp_path / "megatron"))
    with pytest.raises(UserError, match=message):
        to_hf(tmp_path / "megatron", tmp_path / "out")


def test_nothing_is_overwritten_unasked(model, tmp_path):
    out, notes = to_megatron(model, tmp_path / "out"), tmp_path / "notes"
    with pytest.raises(UserError, match="--overwrite"):
        to_megatron(model, out)
    to_megatron(model, out, overwrite=True)
    notes.mkdir()
    (notes / "thesis.tex").touch()
    for target, message in [
        (notes, "not a model's folder"),
        (model, "holds the source"),
        (tmp_path, "holds the source"),
    ]:
        with pytest.raises(UserError, match=message):
            to_megatron(model, target, overwrite=True)
    assert (notes / "thesis.tex").exists()


def test_an_interrupted_conversion_leaves_nothing_that_looks_complete(model, tmp_path, monkeypatch):
    saved, old = to_megatron(model, tmp_path / "megatron"), shutil.copytree(model, tmp_path / "old")

    def interrupt(path, content):
        assert not (tmp_path / "new").exists() and not (path.parent / "config.json").exists(), "what a kill would leave"
        raise KeyboardInterrupt

    monkeypatch.setattr(convert, "write_shard", interrupt)
    for out in (tmp_path / "new", old):
        with pytest.raises(KeyboardInterrupt):
            to_hf(saved, out, overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["megatron", "model", "old"]
    torch.testing.assert_close(tensors(old), tensors(model), rtol=0, atol=0)
