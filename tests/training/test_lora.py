"""A LoRA run: what it saves, what it exports, and that it resumes."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from megatron_polygrpo.models.checkpoint_format import Checkpoint
from megatron_polygrpo.models.locate import locate_model
from megatron_polygrpo.models.lora import round_merged
from megatron_polygrpo.models.pieces import Box
from megatron_polygrpo.models.sources import fingerprint
from tests import forked, tiny

SETTINGS = ["train.lora_rank=4", "train.lr=1e-2", "checkpoint.every=2", "method.beta=0.1"]


@pytest.fixture(scope="module", params=["lora", "qwen3-dapo"])
def trained(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    toy = tiny.make_task(folder, tiny.make_model(folder / "model", "qwen3", head_dim=16))
    settings = (
        SETTINGS
        if request.param == "lora"
        else ["variants/dapo", "variants/adaptive", "checkpoint.every=2", "train.schedule=cosine"]
    )
    forked.polygrpo("train", toy, f"run.dir={folder / 'run'}", *settings)
    return folder


only_lora = pytest.mark.parametrize("trained", ["lora"], indirect=True)


def weights(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def test_it_resumes_bit_for_bit(trained, tmp_path):
    run = shutil.copytree(trained / "run", tmp_path / "run")
    shutil.rmtree(run / "checkpoints/step-000004")
    assert "from step 2" in forked.polygrpo("train", run / "config.yaml")
    for name in ("hf", "adapter"):
        torch.testing.assert_close(weights(run / name), weights(trained / "run" / name), rtol=0, atol=0)
    assert weights(run / "hf") and (run / "superseded/001/hf").exists()


@only_lora
def test_peft_loads_the_adapter_and_gives_the_merged_model(trained):
    run, base = trained / "run", AutoModelForCausalLM.from_pretrained(trained / "model")
    merged, ours, start = (
        PeftModel.from_pretrained(base, run / "adapter").merge_and_unload(),
        weights(run / "hf"),
        weights(trained / "model"),
    )
    torch.testing.assert_close(ours, merged.state_dict())
    assert {name for name in ours if not torch.equal(ours[name], start[name])} == {
        name for name in ours if "_proj" in name
    }
    steps = tiny.metrics(run)
    assert steps[0]["kl"] == 0 < steps[1]["kl"] and max(step["sampler_gap"] for step in steps) < 1e-4


@only_lora
def test_a_checkpoint_holds_only_adapters_and_is_the_same_model_as_the_export(trained):
    run = trained / "run"
    checkpoint = locate_model(str(run))
    assert all(".lora." in name for name in Checkpoint(checkpoint.folder, checkpoint.arch).tensors)
    assert (
        fingerprint(checkpoint)
        == fingerprint(locate_model(str(run / "hf")))
        != fingerprint(locate_model(str(trained / "model")))
    )


@pytest.mark.parametrize("size", [1e-7, 1e-6, 1e-5, 1e-3])
def test_a_change_of_any_size_survives_rounding_to_bf16_and_no_change_leaves_the_weights(size):
    generator, box = torch.Generator().manual_seed(0), Box("matrix", (0, 0), (1024, 1024))
    base = (torch.randn(box.shape, generator=generator) * 0.02).bfloat16()
    change = size * torch.randn(1024, 8, generator=generator) @ torch.randn(8, 1024, generator=generator)
    merged = round_merged(base + change, torch.bfloat16, box, box.shape)
    assert ((merged.float() - base) * change).sum() / change.square().sum() == pytest.approx(1, abs=0.07)
    assert torch.equal(round_merged(base.float(), torch.bfloat16, box, box.shape), base)
    part = Box("matrix", (5, 300), (2, 100))
    assert torch.equal(round_merged((base + change)[part.slices], torch.bfloat16, part, box.shape), merged[part.slices])


def test_a_checkpoint_is_not_merged_into_another_base(toy, tmp_path):
    model, run = shutil.copytree(toy.parent / "model", tmp_path / "model"), tmp_path / "run"
    forked.polygrpo("train", toy, f"run.dir={run}", f"model.path={model}", *SETTINGS, "train.steps=1")
    moved = model.rename(tmp_path / "moved")
    tiny.make_model(model, tied=True, seed=1)
    assert "holds only adapters" in forked.polygrpo("convert", "to-hf", run, tmp_path / "out", status=2)
    forked.polygrpo("train", run / "config.yaml", f"model.path={moved}", "train.steps=2")
    forked.polygrpo("convert", "to-hf", run / "checkpoints/step-000001", tmp_path / "out")
    torch.testing.assert_close(weights(tmp_path / "out"), weights(run / "hf-step-000001"), rtol=0, atol=0)
    assert json.loads((run / "hf-step-000001/adapter/trained.json").read_text())["step"] == 1
