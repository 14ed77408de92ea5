"""variants/sft: its reading of worked responses, and whole runs."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.base.records import Problem
from megatron_polygrpo.config.reading import load_config
from megatron_polygrpo.config.settings import DataConfig, PromptConfig
from megatron_polygrpo.data.problems import load_problems
from megatron_polygrpo.data.prompter import Prompter
from megatron_polygrpo.data.worked import WorkedResponses
from megatron_polygrpo.planning.placement import devices_needed
from megatron_polygrpo.planning.plan import for_cluster
from tests import forked, tiny
from tests.evaluation.folders import write_lines
from tests.learner import reference

WORKED = "Add them: 1 + 1 = 2\n#### 2"


@pytest.mark.parametrize(
    ("row", "named", "answer"),
    [
        ({"question": "Q?", "answer": WORKED}, None, "2"),
        ({"question": "Q?", "response": "2", "solution": WORKED}, None, "2"),
        ({"prompt": "Q?", "completion": WORKED}, None, ""),
        ({"messages": [{"role": "user", "content": "Q?"}, {"role": "assistant", "content": WORKED}]}, None, ""),
        ({"question": "Q?", "answer": "2", "solution": "Twice one makes 2 in all.", "trace": WORKED}, "trace", "2"),
    ],
)
def test_the_worked_response_is_found(tmp_path, row, named, answer):
    config = DataConfig([str(write_lines(tmp_path / "a.jsonl", [row]))], unlabelled=True, response_column=named)
    assert [(p.question, p.answer, p.worked) for p in load_problems(config, worked=True)] == [("Q?", answer, WORKED)]


def test_bare_answers_are_not_taken_for_worked_responses(toy):
    with pytest.raises(UserError, match="no column of worked responses. Set data.response_column"):
        load_problems(DataConfig([str(toy.parent / "problems.jsonl")]), worked=True)
    with pytest.raises(UserError, match="cannot ask for other languages"):
        load_config(str(toy), ["method.objective=sft"])


def test_a_response_ends_as_the_chat_template_ends_it_unless_it_is_cut(toy, caplog):
    prompter = Prompter(toy.parent / "model", PromptConfig(template="{question}"), tiny.VOCAB)
    problems = [Problem("Q?", "", place=f"line {n}", worked=text) for n, text in enumerate(["Zwölf.", "x" * 20])]
    worked = WorkedResponses(prompter, problems, max_new_tokens=8)
    (prompt,) = prompter.prompts("Q?", [None], [0])
    whole, cut = (worked.completion(problem, prompt) for problem in problems)
    turns = [{"role": "user", "content": "Q?"}, {"role": "assistant", "content": "Zwölf."}]
    expected = prompter.tokenizer.apply_chat_template(turns, tokenize=False).rpartition("<|im_start|>")[0].rstrip()
    assert prompter.tokenizer.decode(np.concatenate([prompt.tokens, whole.tokens])) == expected and not whole.truncated
    assert cut.truncated and prompter.tokenizer.decode(cut.tokens) == "x" * 8
    assert "1 responses are cut at rollout.max_new_tokens=8: line 1" in caplog.text
    with pytest.raises(UserError, match="line 9: the response holds the model's control token"):
        WorkedResponses(prompter, [Problem("Q?", "", place="line 9", worked="a<|im_end|>b")], 8)


def test_a_job_has_gpus_for_samplers_only_if_it_validates():
    def gpus(*settings):
        config = load_config("qwen2.5-7b", ["variants/sft", "rollout.placement=separate", *settings])
        return devices_needed(for_cluster(config)) - config.parallel.ranks

    assert gpus("data.validation=null") == 0 < gpus("data.validation=0.05")


def test_a_run_learns_as_transformers_would_resumes_and_starts_an_rl_run(toy, tmp_path):
    rows = [{"question": f"{n} + {n}?", "answer": f"It is {n} + {n} = {2 * n}\n#### {2 * n}"} for n in range(8)]
    data = write_lines(tmp_path / "worked.jsonl", rows)
    words = ["train", toy, "variants/sft", f"data.train={data}", "rollout.max_new_tokens=40", "checkpoint.every=2"]
    run, scored = tmp_path / "run", tmp_path / "scored"
    no_server = ["rollout.backend=sglang", "rollout.python=/absent"]
    for steps in (1, 3):
        forked.polygrpo(*words, f"run.dir={run}", f"train.steps={steps}", *no_server)

    model = reference.load(toy.parent / "model")
    first = tiny.read_lines(run / "rollouts" / "step-000001.jsonl")
    assert {row["response"] for row in first} < {row["answer"] for row in rows}
    losses = [-reference.logprobs(model, row["prompt_ids"], row["response_ids"], 1.0) for row in first]
    torch.cat(losses).mean().backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    metrics = tiny.metrics(run)
    assert metrics[0]["grad_norm"] == pytest.approx(float(norm), 1e-4) and metrics[2]["loss"] < metrics[0]["loss"]

    forked.polygrpo(*words, f"run.dir={scored}", "train.steps=3", f"data.validation={write_held_out(tmp_path)}")
    assert ["validation/lenient" in step for step in tiny.metrics(scored)] == [False, True, True]
    weights = [load_file(next((folder / "hf").glob("*.safetensors"))) for folder in (run, scored)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)

    forked.polygrpo("report", scored)
    assert "Loss (nats a token)" in (scored / "report.html").read_text()

    # The validating sampler had the trained weights: `eval` of the export writes the same.
    benchmark = f"eval.benchmarks=held={tmp_path / 'held.jsonl'}"
    forked.polygrpo("eval", scored, benchmark, "eval.max_new_tokens=40", "--out", tmp_path / "eval")
    written = [
        [row["response_ids"] for row in tiny.read_lines(folder / "responses.jsonl")]
        for folder in (tmp_path / "eval", scored / "validation" / "step-000003", scored / "validation" / "step-000000")
    ]
    assert written[0] == written[1] != written[2]
    forked.polygrpo("train", toy, f"model.path={run / 'hf'}", f"run.dir={tmp_path / 'rl'}", "train.steps=1")

    data.write_text(data.read_text().replace("It is", "We get"))
    refusal = forked.polygrpo(*words, f"run.dir={run}", "train.steps=4", status=2)
    assert "data.response_column has other content" in refusal


def write_held_out(folder):
    return write_lines(folder / "held.jsonl", [{"question": "9 + 9?", "answer": "18", "language": "en"}])
