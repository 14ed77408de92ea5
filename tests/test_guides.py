"""The guides' commands work. The guide to a cluster is in launch/test_slurm.py, and that to sweeps in analysis/."""

import re
from pathlib import Path

import pytest

from tests import guides
from tests.evaluation.folders import write_benchmark


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_your_own_data(toy, tmp_path):
    data, plan, train, status, evaluate, report = guides.open_guide("your-own-data")
    assert "Problems: 4 (en 1, de 1, fr 1, es 1)" in guides.run(data)
    with Path("problems.csv").open("a") as file:
        file.writelines(f"What is {n} more than {'ten ' * n}?,{n + 10 * n},en\n" for n in range(1, 71))
    assert re.search(r"1 x h100.*It fits", guides.run(plan), re.DOTALL)
    assert "Held-out accuracy" in guides.run(train, guides.shrinking(toy, rollout={"max_new_tokens": 4}))
    assert re.search(r"finished\nStep +1 of 1.*\nHeld out +lenient 0.00", guides.run(status), re.DOTALL)
    assert "mgsm" in guides.run(
        evaluate, f"eval.benchmarks=mgsm={write_benchmark(tmp_path / 'set')}", "eval.max_new_tokens=2"
    )
    guides.run(report)
    assert Path("runs/mine/report.html").exists() and Path("runs/mine/hf/config.json").exists()


def test_troubleshooting(toy):
    cut_off, status, longer = guides.open_guide("troubleshooting")
    model = f"model.path={toy.parent / 'model'}"
    small = [model, "prompt.examples=[]", "train.questions_per_step=1", "train.micro_batch_tokens=2048"]
    assert "Every group was tied in 2 steps" in guides.run(cut_off, *small, status=1)
    shown = guides.run(status)
    assert re.match(r"State +failed\nCause +Every group was tied", shown) and "tied 1.00, truncated 1.00" in shown
    assert "step 1/1" in guides.run(longer, *small, "train.steps=1")
