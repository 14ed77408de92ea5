"""Sampling and publishing against each real sampler, with a real learner in this process."""

import copy
import json
import os
import threading
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

from megatron_polygrpo.base.errors import RunError, SamplerLost, UserError
from megatron_polygrpo.base.records import Chunk, Sample
from megatron_polygrpo.base.stop_strings import StopStrings
from megatron_polygrpo.config.reading import apply_overrides, load_config
from megatron_polygrpo.config.resolve import resolve_auto
from megatron_polygrpo.config.settings import Config, PromptConfig, TrainConfig
from megatron_polygrpo.data.problems import load_problems
from megatron_polygrpo.data.prompt_source import PromptSource, Question
from megatron_polygrpo.data.prompter import Prompter
from megatron_polygrpo.distributed.network import LOOPBACK, use_interface_of
from megatron_polygrpo.distributed.ranks import Ranks
from megatron_polygrpo.learner import runtime
from megatron_polygrpo.models.random_model import BYTE_TOKENS
from megatron_polygrpo.rollout import server_client
from megatron_polygrpo.rollout.drafts import Draft
from megatron_polygrpo.rollout.embedded import EmbeddedSampler
from megatron_polygrpo.rollout.scheduling import ExpectedLengths
from megatron_polygrpo.rollout.servers import ServerPool
from megatron_polygrpo.rollout.supervisor import ServerSupervisor, read_address
from megatron_polygrpo.rollout.transports import TRANSPORTS
from megatron_polygrpo.training.inputs import prepare_inputs
from megatron_polygrpo.training.weight_sync import PROBE
from tests import forked, tiny
from tests.processes import with_text
from tests.sglang_envs import sglang_python
from tests.shared import DATA, needs_data


@pytest.fixture(scope="module")
def ranks():
    runtime.prepare("cpu", TrainConfig())
    use_interface_of(LOOPBACK)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield Ranks()
    from megatron.core import parallel_state

    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


def start(toy, folder, ranks, backend, *settings):
    from megatron_polygrpo.training.restoring import restore_learner
    from megatron_polygrpo.training.weight_sync import WeightSync

    config = load_config(str(toy), [f"run.dir={folder}", "rollout.max_new_tokens=500", *settings])
    if backend != "embedded":
        config.rollout.backend, config.rollout.python = "sglang", sglang_python()
    resolve_auto(config, "cpu")
    inputs = prepare_inputs(config)
    constrained = copy.copy(inputs.prompter)
    inputs.prompter.masks = None  # only the test of masks has them
    with ExitStack() as stack:
        if backend == "embedded":
            sampler = EmbeddedSampler(config, inputs.start.model.folder, inputs.prompter.stop_ids)
        else:
            stack.enter_context(closing(ServerSupervisor(config, inputs.start.model, 0, 0, LOOPBACK)))
            sampler = ServerPool(config, inputs.prompter.stop_ids, LOOPBACK, inputs.start.model.arch.family)
        stack.callback(sampler.close)
        state, prompts = restore_learner(config, inputs.start, ranks)[0], inputs.prompt_source.questions(1)[0].prompts
        weight_sync = WeightSync(state, sampler, ranks, inputs.prompter.tokenizer.encode(PROBE))
        weight_sync.verify_weight_sync("first")
        yield SimpleNamespace(**locals(), learner=state.learner)


@pytest.fixture(scope="module", params=["embedded", "sglang"])
def rig(request, toy, ranks, tmp_path_factory):
    yield from start(toy, tmp_path_factory.mktemp("run"), ranks, request.param, "variants/script-constrained")


@pytest.fixture
def server(rig):
    if rig.backend == "embedded":
        pytest.skip("concerns servers only")
    return rig


@pytest.fixture(scope="module", params=["embedded", "sglang"])
def bf16(request, toy, ranks, tmp_path_factory):
    yield from start(toy, tmp_path_factory.mktemp("run"), ranks, request.param, "train.precision=bf16", "train.lr=1e-6")


def sample(rig, prompts=None, temperature=0.7, length=12):
    prompts = prompts or rig.prompts
    completions = rig.sampler.submit([prompts], temperature, length)[0].result()
    rows = enumerate(zip(prompts, completions, strict=True))
    return [Sample(prompt.tokens, done.tokens, done.logprobs, advantage=(-1.0) ** n) for n, (prompt, done) in rows]


def gap(rig, samples, temperature=0.7):
    ours = np.concatenate(rig.learner.logprobs(samples, temperature))
    return np.abs(ours - np.concatenate([s.logprobs for s in samples])).max()


def learn(rig, samples):
    rig.learner.accumulate(Chunk(samples, last=True))
    rig.learner.update(1)


def call(rig, route, body=None, key=None):
    address = read_address(rig.sampler.run, 0)
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {address.key if key is None else key}"}
    data = None if body is None else json.dumps(body).encode()
    return urllib.request.urlopen(urllib.request.Request(f"{address.url}/{route}", data, headers), timeout=60).read()


def test_logprobs_agree_at_temperature_despite_generation_config(rig):
    assert "repetition_penalty" in (Path(rig.config.model.path) / "generation_config.json").read_text()
    samples = sample(rig, length=40)
    assert gap(rig, samples) < 1e-4 < 0.1 < gap(rig, samples, temperature=1.0)
    # With that file's top-k of 5, every token would be among the likeliest.
    assert np.concatenate([s.logprobs for s in samples]).min() < -6


def test_equal_prompts_give_different_responses(rig):
    prompts = rig.inputs.prompter.prompts("1 + 1?", ["en"] * 5, seeds=range(5))
    assert len({tuple(s.response) for s in sample(rig, prompts)}) == 5


def test_greedy_is_repeatable_and_scored_raw(rig):
    first, second = sample(rig, temperature=0), sample(rig, temperature=0)
    assert [s.response.tolist() for s in first] == [s.response.tolist() for s in second]
    assert gap(rig, first, temperature=1.0) < 1e-4


def test_stop_tokens_and_unused_ids_pass_through(rig):
    prompts = rig.inputs.prompter.prompts("1 + 1?", [None] * 40, seeds=range(40))
    completions = rig.sampler.submit([prompts], 2.0, 30)[0].result()
    assert {done.truncated for done in completions} == {True, False}
    assert any(done.tokens.max() >= BYTE_TOKENS for done in completions)
    for done in completions:
        assert (done.tokens[-1] == 258) != done.truncated and 258 not in done.tokens[:-1]
        text = rig.inputs.prompter.decode(done.tokens)
        assert not rig.inputs.reward_function(
            rig.inputs.prompt_source.problems[0], prompts[0], done, text
        ).grade.correct
    assert gap(rig, [Sample(prompts[0].tokens, done.tokens, done.logprobs) for done in completions], 2.0) < 1e-4


def test_top_k_and_top_p_cut_the_draw_and_not_the_logprobs(rig):
    prompts = rig.inputs.prompter.prompts("1 + 1?", [None] * 8, seeds=range(8))
    greedy = sample(rig, prompts[:1], temperature=0, length=4)[0].response.tolist()
    for cut, firsts in [({"top_k": 1}, 1), ({"top_p": 1e-4}, 1), ({"top_k": 2}, 2)]:
        completions = rig.sampler.submit([prompts], 9.0, 4, **cut)[0].result()
        assert len({done.tokens[0] for done in completions}) <= firsts
        assert all(done.tokens.tolist() == greedy for done in completions) == (firsts == 1)
        assert gap(rig, [Sample(prompts[0].tokens, done.tokens, done.logprobs) for done in completions], 9.0) < 1e-4


def test_a_response_ends_at_the_token_that_completes_a_stop_string(rig, monkeypatch):
    """A greedy response, with each id spelled out, is cut at and around the edges of a server's segments."""

    def spell(tokens):
        return "".join(f"<{token}>" for token in tokens)

    monkeypatch.setattr(server_client, "SEGMENT_TOKENS", 3)
    prompts = rig.prompts[:1]
    whole = sample(rig, prompts, temperature=0, length=8)[0].response.tolist()
    for end in (1, 3, 4, 8, None):
        stop = spell(whole[:end]) if end else "never"
        monkeypatch.setattr(rig.sampler, "stop_strings", StopStrings([stop], spell))
        completions = rig.sampler.submit([prompts * 3], 0, 8)[0].result()
        assert [(done.tokens.tolist(), done.truncated) for done in completions] == [(whole[:end], not end)] * 3
        assert gap(rig, [Sample(prompts[0].tokens, done.tokens, done.logprobs) for done in completions], 1.0) < 1e-4


@pytest.mark.parametrize("pieces", ["whole", "segments", "carried"])
def test_sampler_and_learner_apply_one_script_mask_even_across_a_cut_character(rig, monkeypatch, pieces):
    if pieces == "segments":
        monkeypatch.setattr(server_client, "SEGMENT_TOKENS", 5)
        monkeypatch.setattr(rig.sampler, "stop_strings", StopStrings(["never"], str))
    prompts = rig.constrained.prompts("1 + 1?", ["ru", None, "zh", "th"], range(4))
    draft = Draft.begin(Question(None, prompts), 1, 0)
    while not draft.is_whole(24):
        written = rig.sampler.submit([draft.continuations()], 0.7, 4 if pieces == "carried" else 24)[0].result()
        draft = draft.extended(written, StopStrings())
    samples = []
    for prompt, done in zip(prompts, draft.written, strict=True):
        states = prompt.constraint and prompt.constraint.states(done.tokens)
        samples.append(Sample(prompt.tokens, done.tokens, done.logprobs, mask_states=states))
        if prompt.language:
            assert "\ufffd" not in rig.inputs.prompter.decode(done.tokens)[:-1]
    assert gap(rig, samples) < 1e-4 < 0.1 < gap(rig, [replace(each, mask_states=None) for each in samples])


def test_a_stop_token_in_the_last_place_allowed_is_no_truncation(server, monkeypatch):
    first = int(sample(server, server.prompts[:1], temperature=0, length=1)[0].response[0])
    monkeypatch.setitem(server.sampler.sampling, "stop_token_ids", [first])
    assert not server.sampler.submit([server.prompts[:1]], 0, 1)[0].result()[0].truncated


def test_the_language_that_ran_longest_starts_first_and_responses_keep_their_places(server, monkeypatch):
    prompter, client = server.inputs.prompter, server.sampler.servers[0]
    monkeypatch.setitem(server.sampler.sampling, "ignore_eos", True)
    monkeypatch.setattr(server.sampler, "lengths", ExpectedLengths())
    for language, length in {"en": 1, "th": 3, "bn": 5}.items():
        sample(server, prompter.prompts("1 + 1?", [language], [0]), length=length)
    groups = [prompter.prompts("2 + 2?", ["en", "th"], [0, 1]), prompter.prompts("3 + 3?", ["th", "en", "bn"], [0] * 3)]
    languages = {prompt.tokens.tobytes(): prompt.language for group in groups for prompt in group}
    real, started = client.generate, []

    async def watch(prompts, *rest):
        started.append([languages[prompt.tokens.tobytes()] for prompt in prompts])
        return await real(prompts, *rest)

    monkeypatch.setattr(client, "generate", watch)
    for group, future in zip(groups, server.sampler.submit(groups, 0.7, 4), strict=True):
        pairs = zip(group, future.result(), strict=True)
        assert gap(server, [Sample(prompt.tokens, done.tokens, done.logprobs) for prompt, done in pairs]) < 1e-4
    assert started == [["bn"], ["th", "en"], ["th"], ["en"]]


def test_a_server_prefills_what_a_group_shares_once(server):
    questions = [f"{number} " + "times seven, " * 10 for number in range(16)]
    groups = [server.inputs.prompter.prompts(question, [None, "en", "th", "bn"], range(4)) for question in questions]
    assert share_not_prefilled(server.sampler, groups) > 0.65  # of at most 0.72


@needs_data
def test_a_server_does_not_compute_most_tokens_of_real_prompts(server):
    """Each of Qwen2.5's ids is mapped to two of the tiny model's, so the prompts share exactly what they did."""
    prompter = Prompter(DATA / "qwen2.5", PromptConfig(), 151936)
    config = apply_overrides(Config(), [f"data.train={DATA / 'mgsm'}/*.tsv", "train.questions_per_step=16"])
    questions = PromptSource(config, load_problems(config.data), prompter, 2048).next()
    small = {}
    for token in np.concatenate([prompt.tokens for question in questions for prompt in question.prompts]):
        small.setdefault(token, divmod(len(small), 256)[::-1])
    groups = [
        [replace(prompt, tokens=np.concatenate([small[token] for token in prompt.tokens])) for prompt in q.prompts]
        for q in questions
    ]
    assert share_not_prefilled(server.sampler, groups) > 0.7


def share_not_prefilled(pool, groups):
    """By the server's own count of cached tokens, starting from an empty cache."""
    pool.sleep()
    pool.wake()
    before = pool.servers[0].prefilled
    for future in pool.submit(groups, 1.0, 4):
        future.result()
    return 1 - (pool.servers[0].prefilled - before) / sum(len(prompt.tokens) for group in groups for prompt in group)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_each_transport_updates_a_server(server, transport, monkeypatch):
    server.sampler.transport.reset()
    monkeypatch.setattr(server.config.rollout, "transport", transport)
    monkeypatch.setattr(server.sampler, "transport", TRANSPORTS[transport](server.sampler))
    monkeypatch.setattr(server, "weight_sync", new_weight_sync(server))
    check_updates(server, transport)
    server.sampler.transport.reset()
    monkeypatch.undo()
    server.weight_sync = new_weight_sync(server)  # the earlier one's record of what the server holds is out of date


def new_weight_sync(rig):
    from megatron_polygrpo.training.weight_sync import WeightSync

    weight_sync = WeightSync(rig.state, rig.sampler, rig.ranks, rig.inputs.prompter.tokenizer.encode(PROBE))
    weight_sync.verify_weight_sync("anew")
    return weight_sync


def test_no_cache_or_old_weight_survives_an_update(rig):
    check_updates(rig, "default")


def check_updates(rig, transport):
    for step in range(2):
        before = sample(rig)  # puts the prompts in the prefix cache
        learn(rig, before)
        rig.sampler.sleep()
        rig.weight_sync.publish(f"{transport}-{step}")
        rig.sampler.wake()
        assert gap(rig, sample(rig)) < 1e-4 < 0.01 < gap(rig, before)


def test_a_server_refuses_callers_without_its_key(server):
    for route, body in [("server_info", None), ("generate", {}), ("update_weights_from_tensor", {})]:
        with pytest.raises(urllib.error.HTTPError, match="401"):
            call(server, route, body, key="guess")
    key = read_address(server.sampler.run, 0).key
    assert key not in (Path(server.config.run.dir) / "logs" / "sampler-0.log").read_text()


def test_an_aborted_response_is_repeated_and_never_returned(server, monkeypatch):
    client = server.sampler.servers[0]
    real, reasons = client.call, []

    async def watch(route, body=None):
        replies = await real(route, body)
        reasons.extend(reply["meta_info"]["finish_reason"]["type"] for reply in replies if body.get("return_logprob"))
        return replies

    monkeypatch.setattr(client, "call", watch)
    monkeypatch.setitem(server.sampler.sampling, "ignore_eos", True)
    threading.Timer(0.3, call, (server, "abort_request", {"abort_all": True})).start()
    samples = sample(server, server.prompts[:2], length=500)
    assert reasons[0] == "abort" and reasons.count("length") == 2 and [len(s.response) for s in samples] == [500, 500]


@pytest.mark.slow
def test_a_long_response_is_not_taken_for_a_hang(server, monkeypatch):
    monkeypatch.setitem(server.sampler.sampling, "ignore_eos", True)
    monkeypatch.setattr(server.sampler.servers[0], "stall_seconds", 5)
    prompts, spent = server.prompts, 0
    while spent < 8:
        began = time.monotonic()
        assert {len(done.response) for done in sample(server, prompts, length=500)} == {500}
        prompts, spent = prompts * 3, time.monotonic() - began


def test_a_server_sleeps_only_once_it_is_idle(server, monkeypatch):
    monkeypatch.setitem(server.sampler.sampling, "ignore_eos", True)
    client = server.sampler.servers[0]
    before, (future,) = client.prefilled, server.sampler.submit([server.prompts[:1]], 1.0, 100)
    tiny.wait_until(lambda: client.prefilled > before)
    server.sampler.sleep()
    server.sampler.wake()
    assert len(future.result()[0].tokens) == 100


def test_asking_after_its_health_makes_a_sleeping_server_generate_nothing(server):
    server.sampler.sleep()
    log = Path(server.config.run.dir) / "logs" / "sampler-0.log"
    before, began = log.read_text().count("Prefill batch"), time.monotonic()
    call(server, "health", key="none")
    assert time.monotonic() - began < 1 and log.read_text().count("Prefill batch") == before
    server.sampler.wake()


def test_a_learner_that_omits_the_temperature_is_stopped_at_start_up_and_before_an_update(rig, monkeypatch):
    head = type(rig.learner.head).__call__
    monkeypatch.setattr(
        type(rig.learner.head), "__call__", lambda *given, **named: head(*given[:4], 1.0, *given[5:], **named)
    )
    with pytest.raises(RunError, match="fp32 explains at most"):
        rig.weight_sync.verify_weight_sync("untempered")
    before = rig.state.gather("model.norm.weight").clone()
    with pytest.raises(RunError, match="weights were not updated"):
        learn(rig, sample(rig))
    assert torch.equal(rig.state.gather("model.norm.weight"), before)


def test_a_response_from_other_weights_is_refused(server):
    call(server, "update_weight_version", {"new_version": "someone-else", "abort_all_requests": False})
    with pytest.raises(SamplerLost, match="someone-else"):
        sample(server)
    server.weight_sync.verify_weight_sync("again")
    assert gap(server, sample(server)) < 1e-4


def test_attaching_needs_the_key_and_the_same_dtype(server, monkeypatch):
    config, address = copy.deepcopy(server.config), read_address(server.sampler.run, 0)
    config.rollout.urls = [address.url]
    with pytest.raises(RunError, match="POLYGRPO_SGLANG_KEY"):
        ServerPool(config, [258], LOOPBACK)
    monkeypatch.setitem(os.environ, "POLYGRPO_SGLANG_KEY", address.key)
    with closing(ServerPool(config, [258], LOOPBACK)) as attached:
        assert len(attached.submit([server.prompts], 1.0, 4)[0].result()) == 5
    config.train.precision = "bf16"
    with pytest.raises(UserError, match="float32"):
        ServerPool(config, [258], LOOPBACK)


def test_a_run_trains_on_an_attached_server(server, toy, tmp_path, monkeypatch):
    address = read_address(server.sampler.run, 0)
    monkeypatch.setitem(os.environ, "POLYGRPO_SGLANG_KEY", address.key)
    settings = ["rollout.backend=sglang", f"rollout.urls={address.url}", "train.steps=2", f"run.dir={tmp_path}"]
    forked.polygrpo("train", toy, *settings)
    assert [step["sampler_gap"] < 1e-4 for step in tiny.metrics(tmp_path)] == [True, True]
    server.weight_sync.verify_weight_sync("ours again")


def test_each_group_may_have_its_own_limit(rig):
    groups = rig.sampler.submit([rig.prompts, rig.prompts[:2]], 0.7, [2, 5])
    assert [max(len(done.tokens) for done in group.result()) for group in groups] == [2, 5]


@pytest.mark.parametrize("dropped", ["k_proj.weight", "up_proj.weight", "embed_tokens.weight", "down_proj.weight", ""])
def test_a_dropped_tensor_or_publish_is_caught_in_bf16_at_a_tiny_rate(bf16, dropped, monkeypatch):
    bf16.weight_sync.verify_weight_sync("sound")
    samples = sample(bf16)
    send = bf16.sampler.send

    def lossy(bucket, version):
        old = {name: tensor for name, tensor in stale.items() if name in bucket and name.endswith(dropped)}
        send(bucket | old, version)

    # The server is sent its old values, so it reports success and the new version.
    stale = {name: bf16.state.gather(name).clone() for name in bf16.state.weights}
    learn(bf16, samples)
    assert gap(bf16, samples) < 0.2, "log-probs alone would have shown it"
    assert any(not torch.equal(bf16.state.gather(name), stale[name]) for name in stale if name.endswith(dropped))
    monkeypatch.setattr(bf16.sampler, "send", lossy)
    with pytest.raises(RunError, match="did not arrive"):
        bf16.weight_sync.publish("lossy")


@pytest.mark.parametrize("fault", ["dropped", "stale", "swapped"])
def test_a_dropped_stale_or_swapped_shard_is_caught_in_bf16_at_a_tiny_rate(bf16, fault, monkeypatch):
    from megatron_polygrpo.training import publishing

    if bf16.backend == "embedded":
        pytest.skip("concerns servers only")
    first, second = (f"model.layers.{layer}.self_attn.qkv_proj.weight" for layer in (0, 1))
    share, earlier = publishing.share_tensors, {}

    def remember(tensors):
        earlier.update(tensors)
        return share(tensors)

    def spoil(tensors):
        spoilt = {
            "dropped": {name: tensor for name, tensor in tensors.items() if name != first},
            "stale": tensors | {first: earlier[first]},
            "swapped": tensors | {first: tensors[second], second: tensors[first]},
        }
        return share(spoilt[fault])

    bf16.sampler.transport.reset()
    monkeypatch.setattr(bf16.config.rollout, "transport", "ipc")
    monkeypatch.setattr(bf16.sampler, "transport", TRANSPORTS["ipc"](bf16.sampler))
    monkeypatch.setattr(publishing, "share_tensors", remember)
    weight_sync = new_weight_sync(bf16)
    learn(bf16, sample(bf16))
    monkeypatch.setattr(publishing, "share_tensors", spoil)
    with pytest.raises(RunError, match="weights were not updated" if fault == "swapped" else "qkv.* did not arrive"):
        weight_sync.publish("spoilt")
        learn(bf16, sample(bf16))


def test_start_up_catches_tensors_under_the_wrong_names(bf16, monkeypatch):
    send = bf16.sampler.send

    def muddled(bucket, version):
        names = {name: name.replace("layers.0", "layers.#").replace("layers.1", "layers.0") for name in bucket}
        send({names[name].replace("#", "1"): tensor for name, tensor in bucket.items()}, version)

    monkeypatch.setattr(bf16.sampler, "send", muddled)
    with pytest.raises(RunError, match="log-probs differ"):
        bf16.weight_sync.verify_weight_sync("muddled")


def test_a_dead_server_is_replaced_only_when_it_is_asked_for(bf16):
    """On a shared GPU the rollout manager asks while the learner sleeps."""
    if bf16.backend == "embedded":
        pytest.skip("concerns servers only")
    port = f"--port={read_address(bf16.sampler.run, 0).url.rpartition(':')[2]}"
    before = set(with_text(psutil.Process().children(), "sglang_main.py"))
    with_text(before, port)[0].kill()
    with pytest.raises(SamplerLost):
        sample(bf16)
    time.sleep(2)
    assert set(with_text(psutil.Process().children(), "sglang_main.py")) < before
