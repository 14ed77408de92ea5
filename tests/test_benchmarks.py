"""Every benchmark runs at a tiny size and gives its figures. Nothing here judges a speed."""

import ast
import json
from pathlib import Path

import pytest

from tests import forked, tiny
from tests.sglang_envs import sglang_python

BENCH = Path(__file__).parents[1] / "tools" / "bench.py"
# For each, the keys that lead to a figure, and whether it starts servers.
FIGURES = {
    "learner": (["speedup_over_trl"], False),
    "sft": (["small", "speedup_over_trl"], False),
    "flops": (["half tied", "stock_over_ours"], False),
    "head": (["stock_gib"], False),
    "overhead": (["critical_path_seconds"], False),
    "sampling": (["small", "speedup"], True),
    "carry-over": (["times_fewer_rounds"], True),
    "publish": (["ours", "seconds"], True),
    "step": (["small", "speedup"], True),
    "fp8": (["bf16", "sampler_gap"], False),
    "convert": (["small", "bit_exact"], False),
}
SLOW = ("sampling", "carry-over", "publish", "step", "fp8")  # each starts a server or several runs
# For each, its arguments and something that it prints.
MEASUREMENTS = {
    "grading": ("{problems}", "3 of 3 right"),
    "gold-answers": ("{problems}", " 0 exceptions"),
    "loading": ("{problems} --rows 9", ".parquet"),
    "language-id": ("{problems}", "100.0%"),
    "coverage": ("--trials 2", "false alarms"),
    "plan": ("", "NeMo RL, 8B"),
    "kl-noise": ("{run}", "thinning adds"),
    "carried-learning": ("{toy} train.steps=3 data.validation=0.2 --tokens 2", "held_out_accuracy"),
    "lora-merge": ("{run}", "hf/ keeps"),
    "whole-step": (
        "{problems} model.path={model} rollout.max_new_tokens=4 train.questions_per_step=2",
        "speedup_per_step",
    ),
    "script-mask": ("{run}/config.yaml --questions 2", "masked"),
}


def bench(*arguments):
    words = [str(BENCH), *arguments]
    prelude = f"import runpy, sys; sys.argv = {words!r}; sys.path.insert(0, {str(BENCH.parent)!r})\n"
    return forked.polygrpo(prelude=prelude + "runpy.run_path(sys.argv[0], run_name='__main__'); sys.exit()")


@pytest.fixture(scope="module")
def inputs(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    question = "There are {} apples in the basket, and we eat none of them. How many are left for tomorrow?"
    rows = [{"question": question.format(n), "answer": f"None went.\n#### {n}", "language": "en"} for n in (2, 3, 4)]
    (folder / "problems.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    forked.polygrpo("train", toy, f"run.dir={folder / 'run'}", "train.steps=2", "train.lora_rank=2")
    assert tiny.metrics(folder / "run")
    return {"problems": folder / "problems.jsonl", "run": folder / "run", "toy": toy, "model": toy.parent / "model"}


def test_none_is_left_out():
    assigned = (node for node in ast.parse(BENCH.read_text()).body if isinstance(node, ast.Assign))
    lists = {node.targets[0].id: ast.literal_eval(node.value) for node in assigned if isinstance(node.value, ast.List)}
    assert lists == {"NAMES": list(FIGURES), "MEASUREMENTS": list(MEASUREMENTS)}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in FIGURES])
def test_a_benchmark_gives_its_figures(name):
    keys, serves = FIGURES[name]
    settings = [f"rollout.python={sglang_python()}"] * serves
    output = bench(name, "--tiny", "--full", "--repeats=1", "--json", *settings)
    figure = json.loads(next(line for line in output.splitlines() if line.startswith('{"benchmark"')))
    for key in keys:
        figure = figure[key]
    assert figure > 0


@pytest.mark.parametrize("name", MEASUREMENTS)
def test_a_measurement_prints_its_result(name, inputs):
    arguments, printed = MEASUREMENTS[name]
    assert printed in bench(name, *arguments.format(**inputs).split())
