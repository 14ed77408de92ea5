import json
import shutil
from concurrent.futures import Future

import pytest
import torch
from transformers import AutoModelForCausalLM

from megatron_polygrpo.base.errors import SamplerLost
from megatron_polygrpo.base.records import Problem
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.config.reading import load_config
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.evaluation.lens import script_of
from megatron_polygrpo.evaluation.periodic import PeriodicEvaluation
from megatron_polygrpo.evaluation.standalone import Evaluation
from megatron_polygrpo.rollout.standalone import open_sampler
from tests import tiny
from tests.commands.evaluating import polygrpo, refusal, saved, signal_handlers  # noqa: F401
from tests.detector import LID_176
from tests.evaluation.folders import write_benchmark
from tests.processes import running

SAMPLED = ("eval.samples=3", "eval.temperature=1")


@pytest.fixture
def model(toy):
    return toy.parent / "model"


@pytest.fixture
def settings(toy, tmp_path):
    return [str(toy), f"eval.benchmarks=mgsm={write_benchmark(tmp_path / 'set')}", "eval.max_new_tokens=6"]


def test_responses_and_lens_match_transformers_from_a_model_and_its_checkpoint(model, settings, tmp_path, capsys):
    polygrpo("eval", model, *settings, "--out", tmp_path / "hf", "--lens", f"data.train={tmp_path}/set/th.jsonl")
    assert "among the training questions: 4 of mgsm" in capsys.readouterr().out
    rows, prompter = saved(tmp_path / "hf"), Evaluation(str(model), Config(), settings).prompter
    reference = AutoModelForCausalLM.from_pretrained(model)
    assert len(rows) == 8
    for row in rows:
        prompt = prompter.prompts(row["question"], [None], [0])[0].tokens.tolist()
        logits = reference(torch.tensor([prompt + row["response_ids"][:-1]])).logits[0, len(prompt) - 1 :]
        assert logits.argmax(1).tolist() == row["response_ids"]

    layers = json.loads((tmp_path / "hf" / "lens.json").read_text())["free, to en"]
    written = [script_of(prompter.tokenizer.decode([i], True)) for row in rows[:4] for i in row["response_ids"]]
    assert len(layers) == 2 and layers[-1] == {script: written.count(script) for script in written}

    polygrpo("convert", "to-megatron", model, tmp_path / "checkpoint")
    polygrpo("eval", tmp_path / "checkpoint", *settings, "--out", tmp_path / "megatron")
    assert saved(tmp_path / "megatron") == rows
    assert not (tmp_path / "megatron" / ".model").exists()


def test_scripts():
    tokens = {" the": "Latin", "ที่": "Thai", "ের": "Bengali", "答案": "Han", "の": "Kana", " 12.": "no letters"}
    assert {token: script_of(token) for token in tokens} == tokens


def test_an_evaluation_that_was_cut_anywhere_resumes_to_the_same_responses(model, settings, tmp_path, capsys):
    words = ["eval", model, *settings, *SAMPLED, "--out", tmp_path / "out"]
    polygrpo(*words)
    path, whole = tmp_path / "out" / "responses.jsonl", saved(tmp_path / "out")
    assert len({tuple(row["response_ids"]) for row in whole}) == len(whole) == 24
    lines = path.read_bytes().splitlines(keepends=True)
    for kept, left in [(lines[:7] + [lines[7][:50]], 6), (lines[:9], 5), ([lines[0][:9]], 8), (lines, 0)]:
        path.write_bytes(b"".join(kept))
        capsys.readouterr()
        polygrpo(*words)
        assert f"{left} questions to ask" in capsys.readouterr().err
        assert saved(tmp_path / "out") == whole


def test_a_signal_stops_it_and_keeps_what_was_answered(model, settings, tmp_path):
    many = f"eval.benchmarks=mgsm={write_benchmark(tmp_path / 'many', problems=2000)}"
    words = ["eval", model, *settings, many, "rollout.concurrency=2", "--out", tmp_path / "out"]
    with running(tmp_path / "log", *words) as process:
        tiny.wait_until(lambda: saved(tmp_path / "out"), process)
        process.terminate()
    assert process.returncode == 75 and 0 < len(saved(tmp_path / "out")) < 4000
    assert "The same command resumes" in (tmp_path / "log").read_text()


def test_resuming_refuses_any_change_and_loses_nothing(model, settings, tmp_path, capsys):
    out = tmp_path / "out"
    polygrpo("eval", model, *settings, "--out", out)
    before = {path: path.read_bytes() for path in out.glob("*.json*")}
    changes = {
        "eval.max_new_tokens=7": "eval.max_new_tokens was 6, and is now 7",
        "eval.temperature=0.5": "eval.temperature was",
        "eval.limit=2": "The questions have changed",
        "prompt.system=Hello": "prompt.system was",
        "train.precision=bf16": "train.precision was",
    }
    for change, message in changes.items():
        assert message in refusal(capsys, "eval", model, *settings, change, "--out", out)
    other = tiny.make_model(tmp_path / "other", tied=True, seed=1)
    assert "The model's fingerprint was" in refusal(capsys, "eval", other, *settings, "--out", out)
    polygrpo("eval", shutil.copytree(model, tmp_path / "moved"), *settings, "--out", out)
    assert (out / "responses.jsonl").read_bytes() == before[out / "responses.jsonl"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["eval", "eval.samples=4"], "needs eval.temperature"),
        (["eval", "eval.max_new_tokens=4096"], "no room for a prompt"),
        (["eval", "eval.max_new_tokens=4090"], "cannot leave out"),
        (["think", f"reward.detector={LID_176}", "--respond-in", "de,Klingonese"], "not a known language"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(model, settings, tmp_path, capsys, words, message):
    assert message in refusal(capsys, words[0], model, *settings, *words[1:], "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_another_folder_is_not_written_into(model, settings, tmp_path, capsys):
    assert "holds other files" in refusal(capsys, "eval", model, *settings, "--out", tmp_path / "set")


def test_think_asks_every_question_in_every_language(model, settings, tmp_path):
    out = tmp_path / "out"
    polygrpo("think", model, *settings, f"reward.detector={LID_176}", "--respond-in", "de,th", "--out", out, "--lens")
    rows = saved(out)
    first = [row for row in rows if (row["problem"], row["question_language"]) == (0, "th")]
    assert [row["language"] for row in first] == ["en", "en", "en", "de", "en", "th", "de", "en", "th", None]
    assert len(rows) == 80 and len({tuple(row["response_ids"]) for row in first[:3]}) == 3
    polygrpo("report", out)
    assert "Logit lens" in (out / "report.html").read_text()
    assert (out / "tables" / "matrix-obeyed.md").read_text().splitlines()[2] == "| question | de | en | th | free |"


def write_run(run, model, toy, **evaluation):
    shutil.copytree(model, run / "hf")
    (run / "hf" / "trained.json").write_text('{"step": 1}')
    (run / "run.json").write_text("{}")
    (run / "config.yaml").write_text(
        json.dumps(json.loads(toy.read_text()) | {"eval": {"max_new_tokens": 2} | evaluation})
    )
    return run


def test_each_way_of_sampling_a_run_has_its_own_folder(model, toy, tmp_path, capsys):
    benchmarks = [f"mgsm={write_benchmark(tmp_path / 'set', problems=2)}"]
    run = write_run(tmp_path / "run", model, toy, benchmarks=benchmarks)
    other = write_run(tmp_path / "other", model, toy, benchmarks=benchmarks, samples=3, temperature=1)
    for words in ([run, *SAMPLED], [run], [run, *SAMPLED], [other]):
        polygrpo("eval", *words)
    assert capsys.readouterr().err.count("0 questions to ask") == 1
    assert {path.name: len(saved(path)) for path in run.glob("eval/*")} == {"step-000001": 4, "step-000001-t1-n3": 12}
    polygrpo("compare", run, other)
    assert f"A: {run} at step 1, from {run}/eval/step-000001-t1-n3" in capsys.readouterr().out
    assert run / "eval" / "step-000001-t1-n3" in RunFolder(run).after(0)

    shutil.rmtree(run / "eval" / "step-000001")
    (run / "eval" / "step-000001-t1-n3").rename(run / "eval" / "step-000001")  # where earlier releases put it
    polygrpo("eval", run)
    polygrpo("eval", run, *SAMPLED)
    sizes = {path.name: len(saved(path)) for path in run.glob("eval/*")}
    assert sizes == {"step-000001": 12, "step-000001-greedy": 4}


@pytest.mark.parametrize(("names", "chosen"), [(["mine", "other"], "mine"), (["mine", "mgsm"], "mgsm")])
def test_think_on_a_run_takes_the_runs_benchmark(model, toy, tmp_path, names, chosen):
    questions = write_benchmark(tmp_path / "set", problems=2)
    run = write_run(tmp_path / "run", model, toy, benchmarks=[f"{name}={questions}" for name in names])
    polygrpo("think", run, "--matrix-only")
    assert {row["benchmark"] for row in saved(run / "think" / "step-000001")} == {chosen}


def test_evaluation_during_training_replaces_an_abandoned_attempt(model, settings, tmp_path):
    evaluation = Evaluation(str(model), Config(), settings)
    config, found, prompter = load_config(settings[0], settings[1:]), evaluation.target.model, evaluation.prompter
    config.run.dir = str(tmp_path / "run")
    periodic = PeriodicEvaluation(config, found, prompter, [Problem("en: 1 + 1?", "2")])

    class Dead:
        def submit(self, groups, *_):
            futures = [Future() for _ in groups]
            futures[0].set_exception(SamplerLost("gone"))
            return futures

    with pytest.raises(SamplerLost):
        periodic(Dead(), 3)
    with open_sampler(evaluation.config, found, prompter.stop_ids) as sampler:
        metrics = periodic(sampler, 3)
        assert periodic(sampler, 3) == metrics
    (folder,) = (tmp_path / "run" / "periodic").iterdir()
    rows = saved(folder)
    assert folder.name == "step-000003" and len(rows) == 8
    assert metrics["eval/mgsm/truncated/th"] == sum(row["truncated"] for row in rows[4:]) / 4
    assert metrics["eval/mgsm/strict/all"] == 0 and all(key.startswith("eval/") for key in metrics)
    assert json.loads((folder / "evaluation.json").read_text())["overlap"] == {"mgsm": [1]}
