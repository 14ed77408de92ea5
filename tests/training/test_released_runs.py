"""Run folders that earlier releases wrote under Python 3.12.1 must open whole: 92dd180's format 1 and b4ed812's 2.

Each archive holds a tiny model, its task, a run of two steps with its evaluation, and in continued/ the metrics and the
model that the same release reached two steps later. In format 1 every prompt setting is at that release's default.
Format 2 holds out a share, and has a reward whose code later Pythons unparse otherwise.
"""

import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from megatron_polygrpo.cli import main
from tests import forked, tiny
from tests.learner.cases import relative_error


@pytest.fixture(params=[1, 2])
def released(request, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name(f"format-{request.param}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def weights(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def test_it_converts_evaluates_and_reports(released):
    main(["convert", "to-hf", "run", "converted"])
    torch.testing.assert_close(weights(released / "converted"), weights(released / "run/hf"), rtol=0, atol=0)
    assert weights(released / "converted")

    saved = released / "run/eval/step-000002/responses.jsonl"
    whole = tiny.read_lines(saved)
    saved.write_text("".join(saved.read_text().splitlines(keepends=True)[:5]))
    forked.polygrpo("eval", "run")
    assert [row["response_ids"] for row in tiny.read_lines(saved)] == [row["response_ids"] for row in whole]

    main(["report", "run"])
    assert (
        tiny.read_lines(released / "run/rollouts/step-000002.jsonl")[0]["question"]
        in (released / "run/report.html").read_text()
    )


def test_it_resumes_as_that_release_would_have(released):
    assert "from step" not in forked.polygrpo("train", "run/config.yaml")
    forked.polygrpo("train", "run/config.yaml", "train.steps=4")
    ours, theirs = tiny.metrics(released / "run"), tiny.metrics(released / "continued")
    assert [step["reward"] for step in ours] == [step["reward"] for step in theirs]
    assert [step["kl"] for step in ours] == pytest.approx([step["kl"] for step in theirs], 1e-3)
    measured = {key for key in theirs[-1] if not key.startswith("written_in/")}  # too few responses have words
    assert measured <= ours[-1].keys(), "a metric has lost its name"
    start, ours, theirs = (weights(released / name) for name in ("run/hf-step-000002", "run/hf", "continued/hf"))
    assert max(relative_error(ours[key] - start[key], theirs[key] - start[key]) for key in start) < 3e-3


@pytest.mark.parametrize("released", [1], indirect=True)
def test_a_default_that_has_changed_is_named_with_the_way_to_continue(released):
    output = forked.polygrpo("train", "toy.yaml", "run.dir=run", "train.steps=4", status=2)
    assert "prompt.template was" in output and "`polygrpo train run/config.yaml` continues" in output


@pytest.mark.parametrize("released", [2], indirect=True)
def test_a_stored_run_notices_changes_and_keeps_its_held_out_problems(released):
    def train(**options):
        return forked.polygrpo("train", "toy.yaml", "run.dir=run", "train.steps=3", **options)

    def held_out(step):
        return {row["question"] for row in tiny.read_lines(released / f"run/validation/step-{step:06}/responses.jsonl")}

    for name, old, new, message in [
        ("reward.py", "/ 12", "/ 13", "reward.custom has other content"),
        ("problems.jsonl", '"answer": "', '"answer": "1', "this release reads them otherwise"),
    ]:
        text = (released / name).read_text()
        (released / name).write_text(text.replace(old, new))
        assert message in train(status=2)
        (released / name).write_text(text)
    assert "step 0    step 3" in train()
    assert held_out(3) == held_out(0) and len(held_out(0)) == 6
