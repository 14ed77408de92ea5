"""The embedded sampler against plain Transformers, which shares nothing."""

import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from megatron_polygrpo.base.records import Prompt
from megatron_polygrpo.config.reading import apply_overrides
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.rollout import embedded, kv_cache
from megatron_polygrpo.rollout.drawing import draw_tokens
from megatron_polygrpo.rollout.packed_linear import PackedLinear, pack_large_projections
from tests import tiny
from tests.learner import reference

MODELS = {"qwen2": {}, "llama": {"kind": "llama"}, **tiny.RELATIVES}
MODELS["gemma-within-its-window"] = tiny.GEMMA | {"sliding_window": 200}
STOP_IDS = range(0, tiny.VOCAB, 12)  # many, so that responses and whole groups end at different times
# The tokens that the whole batch shares, that each group shares, and that each prompt has of its own.
SHARING = {
    "some": (30, [20, 45, 0, 7], 6),
    "all": (30, [20, 45, 0, 7], 0),
    "groups": (0, [20, 45, 1, 7], 6),
    "none": (0, [0, 0, 0, 0], 25),
}


def make_groups(batch, shared, own):
    rng = np.random.default_rng(0)
    firsts = iter(rng.permutation(tiny.VOCAB))  # so that no two stretches start alike by chance

    def stretch(length):
        return np.array([next(firsts), *rng.integers(tiny.VOCAB, size=length)][:length], np.int32)

    start, seeds, groups = stretch(batch), iter(range(99)), []
    for length, size in zip(shared, [4, 3, 2, 1], strict=True):
        prefix = np.append(start, stretch(length))
        tails = [stretch(own and rng.integers(1, own)) for _ in range(size)]
        groups.append([Prompt(None, "", np.append(prefix, tail), next(seeds)) for tail in tails])
    return groups


def sample(folder, groups, *settings):
    """The completions, and how many tokens each pass of the model read."""
    config = apply_overrides(Config(), ["run.device=cpu", "train.precision=fp32", *settings])
    with closing(embedded.EmbeddedSampler(config, folder, STOP_IDS)) as sampler:
        sampler.send(load_file(folder / "model.safetensors"), "")
        passes = []
        sampler.model.model.embed_tokens.register_forward_hook(lambda _, ids, __: passes.append(ids[0].numel()))
        return [done for future in sampler.submit(groups, 0.7, 16) for done in future.result()], passes


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("model"), **MODELS[request.param])


@pytest.mark.parametrize("held_once", [True, False])
@pytest.mark.parametrize("sharing", SHARING)
def test_it_writes_what_transformers_would_and_computes_each_token_once(folder, sharing, held_once, monkeypatch):
    monkeypatch.setattr(kv_cache, "SHARING_TOKENS", 1 if held_once else 10**9)
    monkeypatch.setattr(kv_cache, "TILE_TOKENS", 16)
    monkeypatch.setattr(embedded, "PREFILL_TOKENS", 40)
    groups, model = make_groups(*SHARING[sharing]), reference.load(folder)
    prompts = [prompt for group in groups for prompt in group]
    completions, passes = sample(folder, groups)
    assert len({len(done.tokens) for done in completions}) > 3
    for prompt, done in zip(prompts, completions, strict=True):
        with torch.no_grad():
            expected = reference.distributions(model, prompt.tokens.tolist(), done.tokens.tolist(), 0.7).double()
        uniforms = torch.tensor(np.random.default_rng(prompt.seed).random(len(expected)))
        assert (expected.exp().cumsum(1) <= uniforms[:, None]).sum(1).tolist() == done.tokens.tolist()
        assert np.abs(expected.numpy()[range(len(expected)), done.tokens] - done.logprobs).max() < 1e-4
        assert done.truncated == (done.tokens[-1] not in STOP_IDS)
    distinct = {tuple(prompt.tokens[: end + 1]) for prompt in prompts for end in range(len(prompt.tokens))}
    assert sum(passes) == len(distinct) + sum(len(done.tokens) - 1 for done in completions)

    again, _ = sample(folder, groups)
    assert [done.logprobs.tobytes() for done in again] == [done.logprobs.tobytes() for done in completions]


def test_shared_prefixes_in_bf16(folder, monkeypatch):
    monkeypatch.setattr(kv_cache, "SHARING_TOKENS", 1)
    groups, model = make_groups(*SHARING["some"]), reference.load(folder)
    prompts = [prompt for group in groups for prompt in group]
    for prompt, done in zip(prompts, sample(folder, groups, "train.precision=bf16")[0], strict=True):
        with torch.no_grad():
            expected = reference.logprobs(model, prompt.tokens.tolist(), done.tokens.tolist(), 0.7)
        assert np.abs(expected.numpy() - done.logprobs).mean() < 0.05


@pytest.mark.parametrize(
    ("cut", "kept"),
    [({}, 4), ({"top_k": 2}, 2), ({"top_k": 9999}, 4), ({"top_p": 0.75}, 3), ({"top_p": 0.6, "top_k": 2}, 2)],
)
def test_tokens_are_drawn_in_proportion_and_never_outside_the_cut(cut, kept):
    tokens, shares = [600, 255, 3, 256], torch.tensor([0.4, 0.3, 0.2, 0.1])
    logits = torch.full((1002, 700), -torch.inf)
    logits[:, tokens] = 2 * shares.log()
    drawn, logprobs = draw_tokens(logits, [0, 1 - 2**-53, *np.arange(0.5, 1000) / 1000], 2.0, **cut)
    assert set(drawn.tolist()) == set(tokens[:kept])
    found = drawn[2:].bincount(minlength=700)[tokens[:kept]] / 1000
    torch.testing.assert_close(found, shares[:kept] / shares[:kept].sum(), atol=2e-3, rtol=0)
    torch.testing.assert_close(logprobs, logits[0, drawn] / 2)


def test_a_device_context_still_holds_once_megatron_is_adapted_to_the_cpu():
    """Transformers relies on it as it loads a model, and without it leaves the rotary frequencies unset."""
    program = "import torch; from megatron_polygrpo.learner import cpu; cpu.install()\n"
    program += "with torch.device('meta'): print(torch.tensor([]).device, torch.zeros(1).device)"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.split() == ["meta", "meta"], result.stderr


def test_a_packed_projection_follows_each_new_weight():
    model, hidden = torch.nn.Sequential(torch.nn.Linear(256, 256)).requires_grad_(False), torch.randn(3, 5, 256)
    pack_large_projections(model)
    assert isinstance(model[0], PackedLinear) or not torch.backends.mkldnn.is_available()
    for _ in range(2):
        model.get_parameter("0.weight").copy_(torch.randn(256, 256) / 16)
        with torch.inference_mode():
            torch.testing.assert_close(model(hidden), hidden @ model[0].weight.T + model[0].bias)
