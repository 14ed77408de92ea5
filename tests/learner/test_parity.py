"""The learner against plain Transformers, on real ranks in every layout."""

import copy
import itertools

import pytest
import torch

from megatron_polygrpo.config.settings import ParallelConfig
from megatron_polygrpo.models.architecture import read_architecture
from megatron_polygrpo.planning.memory import learner_memory
from tests import tiny
from tests.learner.cases import expected_for, make_case, relative_error
from tests.learner.ranks import run_cases

ONE_UPDATE = "train.updates_per_step=1"
TOKEN_MEAN = "method.aggregation=token"
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MAIN = {
    f"{kind}-{'tied' if tied else 'untied'}-{objective}": {
        "kind": kind,
        "tied": tied,
        "settings": [f"method.objective={objective}"],
    }
    for kind, tied, objective in itertools.product(["qwen2", "llama"], [True, False], ["grpo", "gspo"])
}
CASES = MAIN | {
    "recompute": {"settings": ["train.recompute=true"]},
    "one-micro-batch": {"settings": [ONE_UPDATE, "train.micro_batch_tokens=8192"]},
    "streamed-in-four-chunks-one-empty": {"settings": [ONE_UPDATE], "cuts": (3, 9, 12), "tied": True},
    "tied-groups-skipped-at-beta-0": {"settings": [ONE_UPDATE, "method.beta=0"], "tied_weight": 1.0},
    **{f"tied-group-weighted-{w}": {"settings": [ONE_UPDATE], "tied_weight": w, "steps": 1} for w in (0.0, 1.0, 8.0)},
    "every-group-tied-and-thinned-out": {"tied_groups": range(4), "tied_weight": 0.0},
    "fewer-sequences-than-ranks": {"settings": [ONE_UPDATE, "train.questions_per_step=1", "method.constrained=0"]},
    "prompts-share-all": {"shared": "all", "steps": 1},
    "prompts-share-none": {"shared": "none", "steps": 1},
    "reference-on-a-share": {"kl_groups": (1, 2), "steps": 1},
    "qwen3-dapo": {"kind": "qwen3", "head_dim": 8, "settings": ["method.clip_high=0.05", TOKEN_MEAN, "method.beta=0"]},
    "mistral-cispo-cosine": {
        "kind": "mistral",
        "sliding_window": None,
        "settings": ["method.objective=cispo", "method.clip_high=0.01", TOKEN_MEAN, "train.schedule=cosine"],
    },
    "constant-divisor-linear": {
        "settings": [
            "method.aggregation=constant",
            "rollout.max_new_tokens=25",
            "train.schedule=linear",
            "train.final_lr_share=0.1",
        ]
    },
    "other-cap-and-adam": {
        "settings": [
            "method.importance_cap=1.2",
            "train.adam_beta1=0.5",
            "train.adam_beta2=0.9",
            "train.adam_epsilon=1e-4",
        ]
    },
    "script-constrained": {"constrained": True, "settings": ["method.objective=gspo"], "steps": 1},
    "sft": {"settings": ["variants/sft", ONE_UPDATE], "tied_groups": (), "steps": 2},
    "sft-lora": {"settings": ["variants/sft", "train.lora_rank=4"], "tied_groups": (), "steps": 1},
    **{
        f"within-language-{part}": {"settings": [ONE_UPDATE], "steps": 1, "own_advantages": part}
        for part in ("whole", "even", "odd")
    },
    "token-mean-streamed": {"settings": [ONE_UPDATE, TOKEN_MEAN], "cuts": (3, 9, 12), "steps": 1},
    "lora-tied": {"settings": ["train.lora_rank=4"], "tied": True},
    "lora-qwen3-recompute": {"kind": "qwen3", "head_dim": 8, "settings": ["train.lora_rank=4", "train.recompute=true"]},
    "fewer-kv-heads-than-server-ranks": {"num_key_value_heads": 2, "vocab_size": 320, "steps": 1},
    **{name: model | {"steps": 1} for name, model in tiny.RELATIVES.items()},
    "gemma-lora-recompute": tiny.GEMMA | {"settings": ["train.lora_rank=4", "train.recompute=true"], "steps": 1},
    "long-positions-llama3-rope": {
        "kind": "llama",
        "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64},
        "head_dim": 16,
        "prompt": (900, 1000),
        "steps": 1,
        "settings": [ONE_UPDATE, "train.questions_per_step=1"],
    },
}
LAYOUTS = {
    "alone": ParallelConfig(),
    "tp2": ParallelConfig(tp=2),
    "pp2": ParallelConfig(pp=2, stage_layers=[1, 4]),
    "dp2": ParallelConfig(dp=2),
}
# Four ranks are slow on two cores, so these layouts run only the cases that they are there for.
FEW = {
    "tp2-pp2": (
        ParallelConfig(tp=2, pp=2),
        [
            "qwen2-tied-grpo",
            "llama-untied-gspo",
            "lora-qwen3-recompute",
            "fewer-kv-heads-than-server-ranks",
            *tiny.RELATIVES,
            "gemma-lora-recompute",
        ],
    ),
    "pp4": (ParallelConfig(pp=4), ["qwen2-tied-grpo"]),
    "tp4": (ParallelConfig(tp=4), ["qwen2-untied-grpo"]),
    "dp2-pp2": (ParallelConfig(dp=2, pp=2), ["streamed-in-four-chunks-one-empty", "fewer-sequences-than-ranks"]),
}
# The loss sees one token at a time, wherever that is, so its forms and the schedules need only one layout.
ALONE = {name for name in MAIN if "gspo" in name and name != "llama-untied-gspo"}
ALONE |= {"llama-untied-grpo", "qwen3-dapo", "mistral-cispo-cosine", "constant-divisor-linear", "other-cap-and-adam"}
ALONE |= {"fewer-kv-heads-than-server-ranks", "sft-lora", *(name for name in CASES if "within-language" in name)}
ALONE |= {*tiny.RELATIVES, "gemma-lora-recompute", "long-positions-llama3-rope"}
# These concern how samples are weighed, and so only how they are shared out.
WEIGHING = {"token-mean-streamed", "reference-on-a-share", *(name for name in CASES if "tied-group-weighted" in name)}
ALONE |= {"one-micro-batch", "sft", "prompts-share-none", "qwen2-untied-grpo", "llama-tied-grpo"}
LEFT_OUT = {"alone": set(), "dp2": ALONE, "tp2": ALONE | WEIGHING, "pp2": ALONE | WEIGHING - {"reference-on-a-share"}}
RUNS = {
    name: (layout, [case for case in CASES if case not in LEFT_OUT[name]]) for name, layout in LAYOUTS.items()
} | FEW
MARKS = {layout: [pytest.mark.slow] * (layout in ("tp4", "pp4")) for layout in RUNS}
EVERY_LAYOUT = [pytest.param(layout, marks=marks) for layout, marks in MARKS.items()]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return {name: make_case(tmp_path_factory.mktemp("case"), **options) for name, options in CASES.items()}


@pytest.fixture(scope="module")
def expected(cases):
    return {name: expected_for(case) for name, case in cases.items()}


@pytest.fixture(scope="module")
def seen_in(cases, tmp_path_factory):
    results = {}

    def run(layout):
        if layout not in results:
            parallel, names = RUNS[layout]
            chosen = {name: copy.deepcopy(cases[name]) for name in names} | {"bf16": copy.deepcopy(cases[names[0]])}
            chosen["bf16"]["config"].train.precision, chosen["bf16"]["steps"] = "bf16", 1
            if "lora-tied" in names:
                chosen["bf16-lora"] = copy.deepcopy(cases["lora-tied"]) | {"steps": 1}
                chosen["bf16-lora"]["config"].train.precision = "bf16"
            for case in chosen.values():
                case["config"].parallel = parallel
            results[layout] = None  # a failed start is not tried again for every case
            results[layout] = run_cases(chosen, tmp_path_factory.mktemp(layout))
        return results[layout]

    return run


@pytest.mark.parametrize(
    ("layout", "name"),
    [pytest.param(layout, name, marks=MARKS[layout]) for layout, (_, names) in RUNS.items() for name in names],
)
def test_equals_transformers(seen_in, expected, layout, name, record_property):
    ours, theirs = seen_in(layout)[name], expected[name]
    errors = {
        "logprobs": relative_error(torch.cat(ours["logprobs"]), torch.cat(theirs["logprobs"])),
        "norms": relative_error(torch.tensor(ours["norms"]), torch.tensor(theirs["norms"])),
        "gradients": max(
            relative_error(mine[key], reference[key])
            for mine, reference in zip(ours["gradients"], theirs["gradients"], strict=True)
            for key in reference
        ),
        "changes": max(relative_error(ours["changes"][key], change) for key, change in theirs["changes"].items()),
    }
    record_property("errors", errors)
    limits = {"logprobs": 1e-5, "norms": 5e-5, "gradients": 3e-4, "changes": 3e-3}
    assert all(errors[key] < limit for key, limit in limits.items()), errors
    assert all(rank["agrees"] for rank in ours["ranks"])
    if name in MAIN:
        assert 0 < sum(step["clipped"] for step in ours["metrics"]) < len(ours["metrics"])
        assert max(ours["norms"]) > 0.5, "the gradient was never clipped"


@pytest.mark.parametrize("layout", EVERY_LAYOUT)
def test_bf16_is_close_and_publishes_its_master_weights(seen_in, expected, layout):
    ours, theirs = seen_in(layout)["bf16"], expected[RUNS[layout][1][0]]
    assert relative_error(ours["logprobs"][0], theirs["logprobs"][0]) < 0.01
    assert ours["norms"][0] == pytest.approx(theirs["norms"][0], rel=0.05)
    assert all(rank["agrees"] for rank in ours["ranks"])


@pytest.mark.parametrize("layout", EVERY_LAYOUT)
def test_no_rank_receives_more_than_its_servers_share_and_an_equal_layout_next_to_nothing(seen_in, layout):
    parallel, names = RUNS[layout]
    for name in names:
        for rank in seen_in(layout)[name]["ranks"]:
            for server_tp, (_, share, received) in rank["shards"].items():
                assert received <= share
                if (server_tp, 1) == (parallel.tp, parallel.pp) and "gemma" not in name:
                    assert received < 64 * 32 * 4 * 2, "only rows that the vocabulary's padding shifts may move"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_samplers_get_the_merged_bf16_weights_that_an_export_has(seen_in, layout):
    assert seen_in(layout)["bf16-lora"]["unlike_export"] < 1e-3


@pytest.mark.parametrize("layout", LAYOUTS)
def test_entropy_describes_the_skipped_groups_too(seen_in, expected, layout):
    name = "tied-groups-skipped-at-beta-0"
    assert [step["entropy"] for step in seen_in(layout)[name]["metrics"]] == pytest.approx(
        expected[name]["entropy"], 1e-4
    )


def test_thinning_leaves_the_mean_gradient_and_the_mean_metrics_unchanged(seen_in):
    dropped, whole, kept = (seen_in("dp2")[f"tied-group-weighted-{weight}"] for weight in (0.0, 1.0, 8.0))
    for name, gradient in whole["gradients"][0].items():
        assert relative_error((7 * dropped["gradients"][0][name] + kept["gradients"][0][name]) / 8, gradient) < 1e-5
    assert whole["metrics"][0]["entropy"] == kept["metrics"][0]["entropy"] != dropped["metrics"][0]["entropy"] > 0
    for name in ("kl", "sampler_gap"):
        left_out, counted, weighted_up = (seen["metrics"][0][name] for seen in (dropped, whole, kept))
        assert (7 * left_out + weighted_up) / 8 == pytest.approx(counted, 1e-5) and left_out != weighted_up


def test_skipping_and_thinning_leave_the_mean_gradient_of_a_users_advantages(seen_in, cases, expected):
    halves = [seen_in("alone")[f"within-language-{half}"]["gradients"][0] for half in ("even", "odd")]
    for name, gradient in expected["within-language-whole"]["gradients"][0].items():
        assert relative_error((halves[0][name] + halves[1][name]) / 2, gradient) < 3e-4
    work = {(sample.group, sample.weight, sample.kl_scale) for sample in cases["within-language-even"]["samples"]}
    assert work == {(0, 1, 2), (1, 1, 0), (2, 1, 2), (3, 0, 1)}, "the tied group is trained on, and the last skipped"


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("layout", EVERY_LAYOUT)
def test_the_plan_has_the_bytes_of_real_ranks(seen_in, cases, layout, precision):
    parallel, (name, *_) = RUNS[layout]
    config, arch = copy.deepcopy(cases[name]["config"]), read_architecture(cases[name]["policy"])
    config.parallel, config.train.precision = parallel, precision
    ranks, per_stage = seen_in(layout)["bf16" if precision == "bf16" else name]["ranks"], parallel.tp * parallel.dp
    for stage in range(parallel.pp):
        planned, real = learner_memory(config, arch, stage), ranks[stage * per_stage : (stage + 1) * per_stage]
        assert {rank["weights"] for rank in real} == {planned.weights}
        masters_are_weights = planned.weights * parallel.tp if precision == "fp32" else 0
        assert sum(rank["optimizer"] for rank in real) - masters_are_weights == planned.optimizer * per_stage
        assert all(0 <= rank["gradients"] - planned.gradients < 8192 for rank in real), "only alignment is added"
