"""Training on top of an adapter, PEFT's or a run's own."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from megatron_polygrpo.base.errors import Damaged, UserError
from megatron_polygrpo.models.convert import to_hf
from megatron_polygrpo.models.locate import locate_model
from megatron_polygrpo.models.peft_export import write_adapter
from megatron_polygrpo.models.sources import open_weights
from megatron_polygrpo.models.weight_map import weight_map
from tests import forked, tiny

IDS = torch.arange(30)[None]
LORA = ["train.lora_rank=4", "train.lr=1e-2", "train.steps=2"]


def make_adapter(base, folder, **options):
    torch.manual_seed(0)
    config = LoraConfig(**{"task_type": "CAUSAL_LM", "init_lora_weights": False, "r": 2} | options)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)
    return folder


def logits(folder):
    loader = AutoPeftModelForCausalLM if (folder / "adapter_config.json").exists() else AutoModelForCausalLM
    with torch.no_grad():
        return loader.from_pretrained(folder)(input_ids=IDS).logits


def assert_same_model(first, second):
    torch.testing.assert_close(logits(first), logits(second), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "down_proj"], "use_rslora": True, "layers_to_transform": [1]},
        {"target_modules": ["k_proj", "up_proj"], "rank_pattern": {"k_proj": 5}, "alpha_pattern": {"1.mlp.up_proj": 3}},
    ],
)
def test_an_adapter_is_the_model_that_peft_makes_of_it(tmp_path, options):
    adapter = make_adapter(tiny.make_model(tmp_path / "base"), tmp_path / "adapter", **options)
    to_hf(locate_model(str(adapter)), tmp_path / "merged")
    assert_same_model(tmp_path / "merged", adapter)
    assert not torch.allclose(logits(tmp_path / "base"), logits(adapter), atol=0.01)
    with pytest.raises(UserError, match="holds the source"):
        to_hf(locate_model(str(adapter)), tmp_path / "base", overwrite=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias=all"),
        ({"target_modules": ["lm_head"]}, "holds lm_head"),
    ],
)
def test_more_than_plain_lora_is_refused_by_name(tmp_path, options, message):
    adapter = make_adapter(tiny.make_model(tmp_path / "base"), tmp_path / "adapter", **options)
    with pytest.raises(UserError, match=message):
        to_hf(locate_model(str(adapter)), tmp_path / "merged")


def test_a_base_that_is_gone_or_other_is_named(tmp_path):
    adapter = make_adapter(tiny.make_model(tmp_path / "base"), tmp_path / "adapter")
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(UserError, match="base_model_name_or_path"):
        locate_model(str(adapter))
    tiny.make_model(tmp_path / "base", hidden_size=32)
    with pytest.raises(UserError, match="does not fit its base"):
        to_hf(locate_model(str(adapter)), tmp_path / "merged")


def test_later_stages_on_a_vision_models_adapter_load_in_peft(tmp_path):
    base = tiny.make_model(tmp_path / "base", **tiny.GEMMA, vision=True)
    adapter = make_adapter(base, tmp_path / "adapter", target_modules=["q_proj", "up_proj"])
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template += "So: "
    tokenizer.save_pretrained(adapter)
    toy, second, third = tiny.make_task(tmp_path, adapter), tmp_path / "second", tmp_path / "third"
    forked.polygrpo("train", toy, f"run.dir={second}", *LORA)
    forked.polygrpo("train", toy, f"run.dir={third}", f"model.path={second}", *LORA)
    for run in (second, third):
        assert_same_model(run / "adapter", run / "hf")
        assert max(step["sampler_gap"] for step in tiny.metrics(run)) < 1e-4
        for folder in ("adapter", "hf"):
            assert AutoTokenizer.from_pretrained(run / folder).chat_template.endswith("So: ")
    assert json.loads((third / "adapter/adapter_config.json").read_text())["r"] == 2 + 4 + 4
    assert not torch.allclose(logits(second / "hf"), logits(third / "hf"), atol=0.01)
    assert "inside run.dir" in forked.polygrpo("train", toy, f"run.dir={base}", status=2)
    benchmark = f"eval.benchmarks=sums={tmp_path / 'problems.jsonl'}"
    forked.polygrpo("eval", adapter, benchmark, "eval.max_new_tokens=4", f"--out={tmp_path / 'eval'}")

    earlier = locate_model(str(second))
    (data,) = earlier.folder.glob("*.distcp")
    weight, source = next(
        (each, name) for each in weight_map(earlier.arch) for name in each.sources if "o_proj" in name
    )
    row = open_weights(earlier, sampling=True).adapters.pair(weight, source).up[1]  # no fingerprint samples it
    data.write_bytes(data.read_bytes().replace(row.numpy().tobytes(), (row * 2).numpy().tobytes()))
    with pytest.raises(Damaged, match="second"):
        write_adapter(locate_model(str(third)), tmp_path / "joined", tmp_path / "unused")
    assert not (tmp_path / "joined").exists()


def test_an_adapter_on_a_checkpoint_loads_in_peft(toy, tmp_path):
    forked.polygrpo("convert", "to-megatron", toy.parent / "model", tmp_path / "checkpoint")
    run = tmp_path / "run"
    forked.polygrpo("train", toy, f"run.dir={run}", f"model.path={tmp_path / 'checkpoint'}", *LORA)
    assert_same_model(run / "adapter", run / "hf")
