"""The self-test passes a sound learner whatever the seed, and fails each broken one. Twenty seeds are slow."""

import pytest

from megatron_polygrpo.config.reading import load_config
from megatron_polygrpo.launch import selftest
from megatron_polygrpo.launch.toy_task import toy_shape
from megatron_polygrpo.learner.limits import HEAD_CHUNK_TOKENS
from megatron_polygrpo.models.locate import find_architecture
from tests import forked, tiny

LORA = ["train.lora_rank=16"]
# Each has the settings that it needs, the Python that injects it, and the line that must report it.
FAULTS = {
    "none": ([], "", None),
    "gradient-a-tenth-too-small": (
        [],
        "from megatron_polygrpo.learner import learner as m; real = m.denominator\n"
        "m.denominator = lambda *given: 1.1 * real(*given)",
        "Gradients",
    ),
    "learner-omits-the-temperature": (
        [],
        "from megatron_polygrpo.learner.head import Head; real = Head.__call__\n"
        "Head.__call__ = lambda *given, **named: real(*given[:4], 1.0, *given[5:], **named)",
        "Training",
    ),
    "weights-never-published": (
        [],
        "from megatron_polygrpo.training.rollout_manager import RolloutManager as m\nm.sync_weights = lambda *_: {}",
        "Training",
    ),
    "adam-forgotten-at-a-resume": (
        [],
        "from megatron_polygrpo.learner.state import LearnerState as m; real = m.load\n"
        "m.load = lambda self, source, updates=None: real(self, source)",
        "Resume",
    ),
    "adapters-merged-to-the-nearest-value": (
        LORA,
        "import megatron_polygrpo.learner.lora as a, megatron_polygrpo.models.lora as b\n"
        "a.round_merged = b.round_merged = lambda exact, dtype, *_: exact.to(dtype)",
        "LoRA",
    ),
}
QUICK = [("adapters-merged-to-the-nearest-value", 0)]


@pytest.mark.parametrize(
    ("fault", "seed"),
    [
        pytest.param(fault, seed, marks=[] if (fault, seed) in QUICK else pytest.mark.slow)
        for seed in range(20)
        for fault in FAULTS
    ],
)
def test_its_verdict(fault, seed, tmp_path, monkeypatch, capsys):
    settings, prelude, subject = FAULTS[fault]
    settings = LORA if fault == "none" and seed % 2 else settings
    settings = [*settings, "run.device=cpu", "train.precision=bf16", "rollout.backend=embedded", f"run.seed={seed}"]
    config = load_config("qwen2.5-0.5b", [*settings, "rollout.temperature=0.7", f"run.dir={tmp_path / 'run'}"])
    monkeypatch.setattr(selftest, "run_polygrpo", lambda command: forked.attempt(*command, prelude=prelude)[0])
    monkeypatch.setattr(selftest, "catch_stop_signals", lambda: None)
    passed = selftest.run_selftest(toy := selftest.prepare_selftest(config))
    output = capsys.readouterr().out
    print(output)
    failures = [line[8:21].strip() for line in output.splitlines() if line.startswith("FAILED")]
    assert passed == (not subject) and failures[:1] == [subject] * bool(subject)
    if not subject:
        steps = tiny.metrics(selftest.Path(toy.run.dir))
        assert not any(step["tied"] for step in steps)
        micro_batches = -(-(steps[0]["tokens/sampled"] + 100) // toy.train.micro_batch_tokens)
        assert micro_batches > 1 and steps[0]["tokens/sampled"] / micro_batches > HEAD_CHUNK_TOKENS["cuda"]


@pytest.mark.parametrize("recipe", ["qwen2.5-0.5b", "qwen2.5-72b", "qwen3-4b", "llama-3-8b", "gemma-3-27b"])
def test_its_model_takes_the_real_ones_kernels(recipe):
    config = load_config(recipe, [])
    real, tp = find_architecture(config.model), config.parallel.tp
    toy = toy_shape(real, tp, config.parallel.pp)
    assert (toy["model_type"], toy["head_dim"]) == (real.model_type, real.head_dim)
    assert toy.get("tie_word_embeddings", real.tied) == real.tied
    assert toy["num_attention_heads"] // toy["num_key_value_heads"] == real.heads // real.kv_heads
    assert toy["intermediate_size"] // tp > 1024
