"""The learner on GPUs against plain Transformers on the CPU."""

import functools
from typing import NamedTuple

import pytest

from tests import tiny
from tests.learner.cases import expected_for, make_case, relative_error
from tests.learner.ranks import run_cases


class Case(NamedTuple):
    tolerance: float  # of the log-probs' relative error. Each gradient gets eight times as much.
    settings: tuple[str, ...] = ()
    model: dict = {}


class Layout(NamedTuple):
    """Its cases share one start of the ranks."""

    gpus: int
    card: str | None
    settings: tuple[str, ...]
    cases: tuple[str, ...]


CASES = {
    "bf16": Case(0.01),
    "bf16-tied": Case(0.01, model={"tied": True}),
    "shares-all": Case(0.01, model={"shared": "all"}),
    "shares-none": Case(0.01, model={"shared": "none"}),
    "qwen3-fp8": Case(0.05, ("train.precision=fp8",), {"kind": "qwen3", "head_dim": 128}),
    "lora": Case(0.01, ("train.lora_rank=8", "train.recompute=true"), {"kind": "qwen3", "head_dim": 64}),
    "lora-fp8": Case(0.05, ("train.lora_rank=8", "train.precision=fp8")),
    "gemma": Case(0.01, model=tiny.GEMMA | {"head_dim": 256, "query_pre_attn_scalar": 168}),
    "gemma-fp8": Case(0.05, ("train.precision=fp8",), tiny.GEMMA | {"head_dim": 128, "query_pre_attn_scalar": 168}),
    "gemma-lora": Case(0.01, ("train.lora_rank=8",), tiny.GEMMA | {"head_dim": 128, "query_pre_attn_scalar": 168}),
    "windowed-mistral": Case(0.01, model=tiny.WINDOWED_MISTRAL),
    "windowed-mistral-fp8": Case(0.05, ("train.precision=fp8",), tiny.WINDOWED_MISTRAL),
    "yarn-qwen3": Case(0.01, model=tiny.YARN_QWEN3 | {"head_dim": 64}),
    "yarn-qwen3-fp8": Case(0.05, ("train.precision=fp8",), tiny.YARN_QWEN3 | {"head_dim": 64}),
    "script-constrained": Case(0.01, model={"constrained": True}),
    "sft": Case(0.01, ("variants/sft",), {"tied_groups": ()}),
    "tensorwise": Case(0.05, ("train.precision=fp8",)),
    "blockwise": Case(0.05, ("train.precision=fp8", "train.fp8_recipe=blockwise")),
}
LAYOUTS = {
    "h100": Layout(1, "h100", (), tuple(CASES)),
    "tp2": Layout(2, "h100", ("parallel.tp=2",), ("bf16", "tensorwise", "blockwise", "lora", "gemma")),
    "pp2": Layout(2, None, ("parallel.pp=2",), ("bf16-tied",)),
    "dp2": Layout(2, None, ("parallel.dp=2",), ("bf16",)),
    "a100": Layout(1, "a100", (), ("bf16", "gemma")),
}
SETTINGS = ("run.device=cuda", "train.precision=bf16", "train.updates_per_step=1", "train.micro_batch_tokens=128")
MODEL = tiny.GPU_SHAPE | {"spread": 0.03, "num_hidden_layers": 3}


def make_gpu_case(folder, layout, case):
    """Lengths are awkward, one chunk is all padding, and gradients add up over several calls of the schedule."""
    settings = [*SETTINGS, *layout.settings, *case.settings]
    return make_case(
        folder, settings, cuts=(3, 9, 12), steps=2 if "train.precision=fp8" in settings else 1, **MODEL | case.model
    )


@pytest.fixture(scope="module")
def run_in(tmp_path_factory):
    @functools.cache
    def run(name):
        layout = LAYOUTS[name]
        cases = {case: make_gpu_case(tmp_path_factory.mktemp(case), layout, CASES[case]) for case in layout.cases}
        same_start = {
            f"{key}-same-start": case | {"original": case["policy"], "steps": 1} for key, case in cases.items()
        }
        return cases, run_cases(cases | same_start, tmp_path_factory.mktemp(name))

    return run


@pytest.mark.parametrize(
    ("layout", "case"),
    [
        pytest.param(name, case, marks=pytest.mark.gpu(count=layout.gpus, card=layout.card))
        for name, layout in LAYOUTS.items()
        for case in layout.cases
    ],
)
def test_the_learner_is_close_to_transformers(run_in, layout, case):
    cases, results = run_in(layout)
    seen, expected, tolerance = results[case], expected_for(cases[case]), CASES[case].tolerance
    error = relative_error(seen["logprobs"][0], expected["logprobs"][0])
    errors = {name: relative_error(seen["gradients"][0][name], grad) for name, grad in expected["gradients"][0].items()}
    print(f"Relative error of the log-probs: {error:.2g}; of the worst gradient: {max(errors.values()):.2g}")
    assert error < tolerance
    assert not {name: value for name, value in errors.items() if not value < 8 * tolerance}
    if len(seen["gradients"]) > 1:  # weights that stayed quantised from the first step would give its gradient again
        for name, (first, second) in {name: [step[name] for step in expected["gradients"]] for name in errors}.items():
            ours = seen["gradients"][1][name]
            assert "_A" in name or relative_error(ours, second) < max(relative_error(ours, first), 8 * tolerance), name
    assert results[f"{case}-same-start"]["metrics"][0].get("kl") == (None if case == "sft" else 0)
    assert all(rank["agrees"] for rank in seen["ranks"])
