"""What a run shows while it trains."""

import json
import shutil

import pytest

from megatron_polygrpo.base.run_folder import RunFolder, step_of
from tests import forked, tiny

# The tiny model never answers rightly, so its verdicts are injected: step 2 is the best.
VERDICTS = """if True:
    from megatron_polygrpo.evaluation import evaluator, validation
    score = validation.Validation.__call__
    def scored(self, sampler, step):
        evaluator.is_leniently_right = lambda problem, _: step == 2 or (step > 2 and problem.language == "de")
        return score(self, sampler, step)
    validation.Validation.__call__ = scored
"""


def test_validation_is_scored_from_step_0_and_the_best_checkpoint_is_kept(toy, tmp_path):
    run, held = tmp_path / "run", tmp_path / "held.csv"
    held.write_text("question,answer,language\nEins?,1,de\nOne?,1,en\nTwo?,2,en\n3 + 3?,6,en\n")
    settings = [f"run.dir={run}", f"data.validation={held}", "checkpoint.every=2", "checkpoint.keep=1"]
    output = forked.polygrpo("train", toy, *settings, "train.steps=2", prelude=VERDICTS)
    assert "validation at step 0: 0.0% right (lenient accuracy), 0.0% right and marked as" in output
    assert all(f", {name} " in output for name in ("length", "truncated", "kl", "tied"))
    shutil.move(run / "hf", tmp_path / "second")
    output = forked.polygrpo("train", toy, *settings, "train.steps=7", prelude=VERDICTS)
    assert [step.get("validation/lenient") for step in tiny.metrics(run)] == [None, 1, None, 0.25, None, 0.25, 0.25]
    assert [line.split() for line in output.splitlines() if line.startswith("de ")] == [["de", "0.0%", "100.0%"]]
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["best", "step-000002", "step-000007"]
    forked.polygrpo("convert", "to-hf", run / "checkpoints/best", tmp_path / "best")
    assert (tmp_path / "best/trained.json").read_text() == (tmp_path / "second/trained.json").read_text()

    def kept():
        return (run / "checkpoints/best").readlink().name, [step_of(path) for path in RunFolder(run).checkpoints()]

    # Scores of another length do not compete with the earlier ones, whose best stays.
    forked.polygrpo("train", toy, *settings, "train.steps=10", "rollout.max_new_tokens=6", prelude=VERDICTS)
    assert kept() == ("step-000008", [2, 8, 10])
    shutil.rmtree(run / "checkpoints/step-000008")
    forked.polygrpo("train", toy, *settings, "train.steps=12", "rollout.max_new_tokens=6", prelude=VERDICTS)
    assert kept() == ("step-000010", [2, 10, 12])


def test_held_out_problems_may_move_but_not_change(toy, tmp_path):
    def train(validation, **options):
        settings = [f"run.dir={tmp_path / 'run'}", "train.steps=1", f"data.validation={validation}"]
        return forked.polygrpo("train", toy, *settings, **options)

    held = tmp_path / "held.csv"
    held.write_text("question,answer\nOne?,1\n")
    train(held)
    train(held := held.rename(tmp_path / "moved.csv"))
    held.write_text("question,answer\nOne?,2\n")
    for other in (held, 0.2, "null"):
        assert "data.validation has other content" in train(other, status=2)


def test_weights_and_biases_gets_one_run_across_a_move_another_for_a_copy_and_no_token(toy, tmp_path):
    pytest.importorskip("wandb")
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    offline |= {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}

    def train(name, steps):
        settings = [f"run.dir={tmp_path / name}", "run.wandb=tests", f"train.steps={steps}"]
        settings += ["cluster.setup=export HF_TOKEN=hf_secret", "cluster.directives=--export=ALL,T=hf_secret"]
        forked.polygrpo("train", toy, *settings, prelude=f"import os; os.environ.update({offline})")

    train("first", 2)
    (tmp_path / "first").rename(tmp_path / "run")
    train("run", 3)
    shutil.copytree(tmp_path / "run", tmp_path / "copy", symlinks=True)
    train("copy", 4)
    assert (tmp_path / "copy/wandb/id").read_text() != (tmp_path / "run/wandb/id").read_text()
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"hf_secret" in path.read_bytes()] == []
    first, second = sorted(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    assert first.name == second.name
    for step, path in zip(tiny.metrics(tmp_path / "run"), (first, first, second), strict=True):
        assert json.dumps(step["grad_norm"]).encode() in path.read_bytes()
