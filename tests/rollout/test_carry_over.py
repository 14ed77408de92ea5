"""Groups that finish in a later step: none is lost, cut or favoured, and a resume changes nothing."""

import json
import shutil
from concurrent.futures import Future
from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from megatron_polygrpo.algorithm.loss import denominator
from megatron_polygrpo.base.errors import SamplerLost
from megatron_polygrpo.base.records import Completion, Sample
from megatron_polygrpo.base.stop_strings import StopStrings
from megatron_polygrpo.config.reading import load_config
from megatron_polygrpo.config.resolve import resolve_auto
from megatron_polygrpo.data.problems import load_problems
from megatron_polygrpo.data.prompt_source import PromptSource
from megatron_polygrpo.data.prompter import Prompter
from megatron_polygrpo.grading.rewards import RewardFunction
from megatron_polygrpo.rollout.completions import join
from megatron_polygrpo.rollout.generator import RolloutGenerator
from tests import forked, tiny

STEPS = 6
LIMIT = 40


class ScriptedSampler:
    """Writes each response to a drawn length, with the step as each token's log-prob, and sometimes loses a group."""

    def __init__(self, prompter, seed):
        self.prompter, self.seed, self.step = prompter, seed, 0
        self.losses = np.random.default_rng(seed)

    def length(self, prompt):
        return int(np.random.default_rng([self.seed, *prompt.text.encode()]).integers(1, 8) ** 2)

    def write(self, prompt, limit):
        written = len(prompt.tokens) - len(self.prompter.tokenizer.encode(prompt.text))
        count = min(limit, self.length(prompt) - written)
        truncated = written + count < self.length(prompt)
        return Completion(np.arange(written, written + count), np.full(count, self.step, np.float32), truncated)

    def submit(self, groups, temperature, limits):
        futures = [Future() for _ in groups]
        for future, group, limit in zip(futures, groups, limits, strict=True):
            if self.losses.random() < 0.1:
                future.set_exception(SamplerLost("Injected."))
            else:
                future.set_result([self.write(prompt, limit) for prompt in group])
        return futures


@pytest.fixture(scope="module")
def prompter(toy):
    return Prompter(toy.parent / "model", load_config(str(toy), []).prompt, tiny.VOCAB)


@settings(max_examples=25)
@given(st.integers(0, 999), st.sampled_from([0.1, 0.3, 0.5]), st.sampled_from([1, 2]), st.booleans())
def test_every_question_is_learned_once_and_whole_through_losses_and_resumes(
    toy, prompter, seed, share, updates, streams
):
    extras = [f"rollout.carry_over={share}", f"rollout.max_new_tokens={LIMIT}", f"train.steps={STEPS}"]
    extras += [f"train.updates_per_step={updates}", "reward.custom=[]", "train.micro_batch_tokens=16"]
    config = load_config(str(toy), [*extras, *["rollout.backend=sglang"] * streams])
    resolve_auto(config, "cpu")
    problems, sampler = load_problems(config.data), ScriptedSampler(prompter, seed)
    state, learned = {"batches": 0}, []
    for sampler.step in range(1, STEPS + 1):
        source = PromptSource(config, problems, prompter, 99)
        with closing(RolloutGenerator(config, source, RewardFunction(config.reward), sampler, state)) as generator:
            samples, last = [], False
            while not last:
                try:
                    chunk = generator.next_chunk(sampler.step)
                    samples, last = samples + chunk.samples, chunk.last
                except SamplerLost:
                    generator.repeat_lost_requests()
            groups, metrics = generator.take_groups()
            state = json.loads(json.dumps(generator.state))
        learned += groups
        assert len(samples) == 5 * len(groups) and {sample.group % updates for sample in samples} == set(range(updates))
        assert len(learned) + metrics["carried"] == 4 * sampler.step
        for sample in samples:
            assert (sample.logprobs < sampler.step).tolist() == [n < sample.stale for n in range(len(sample.response))]
    asked = [prompt.seed for batch in range(STEPS) for _, prompts in source.questions(batch + 1) for prompt in prompts]
    responses = [response for group in learned for response in group.responses]
    assert sorted(response.prompt.seed for response in responses) == sorted(asked)
    for response in responses:
        length = sampler.length(response.prompt)
        assert response.completion.tokens.tolist() == list(range(min(length, LIMIT)))
        assert response.completion.truncated == (length > LIMIT)


@pytest.mark.parametrize("aggregation", ["response", "token", "constant"])
def test_a_question_weighs_the_same_in_a_small_step_and_a_large_one(toy, aggregation):
    config = load_config(str(toy), [f"method.aggregation={aggregation}"])
    sample = Sample(np.arange(3), np.arange(7), np.zeros(7))
    assert (
        denominator(config, [sample] * 10) == denominator(config, [sample] * 20) == denominator(config, [sample] * 35)
    )


def test_a_stop_string_across_the_seam_ends_the_response():
    stop = StopStrings(["234"], lambda tokens: "".join(map(str, tokens)))
    before = Completion(np.array([1, 2]), np.zeros(2), True, stale=2)
    joined = join(before, Completion(np.array([3, 4, 5]), np.ones(3), True), stop)
    assert (joined.tokens.tolist(), len(joined.logprobs), joined.truncated, joined.stale) == ([1, 2, 3, 4], 4, False, 2)


def test_the_gap_is_that_of_fresh_tokens_and_a_resume_is_bit_for_bit(tmp_path):
    toy = tiny.make_brief_task(tmp_path)
    run, copy = tmp_path / "run", tmp_path / "copy"
    forked.polygrpo(
        "train",
        toy,
        f"run.dir={run}",
        *tiny.CARRYING,
        f"train.steps={STEPS}",
        "checkpoint.every=1",
        "checkpoint.keep=9",
    )
    steps = tiny.metrics(run)
    assert max(step["sampler_gap"] for step in steps) < 1e-4 and any(step["stale_tokens"] for step in steps)
    assert sum(step["groups"] for step in steps) == 4 * STEPS and not steps[-1]["carried"]
    stop = next(step["step"] for step in steps if step["carried"])
    assert steps[stop - 1]["rounds"] < 100

    shutil.copytree(run, copy)
    for later in range(stop + 1, STEPS + 1):
        shutil.rmtree(copy / "checkpoints" / f"step-{later:06}")
    assert f"from step {stop}" in forked.polygrpo("train", copy / "config.yaml")
    ours, theirs = (load_file(*folder.glob("hf/*.safetensors")) for folder in (copy, run))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
