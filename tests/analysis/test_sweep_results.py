import base64
import json
import re
import shutil

import pytest

from megatron_polygrpo.analysis.study import Study
from megatron_polygrpo.analysis.study_table import study_tables
from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.cli import main
from megatron_polygrpo.evaluation.tables import Best
from tests.evaluation.folders import graded, write_evaluation, write_lines, write_study


def write_sweep(folder, grid, right):
    """`grid` has each point's settings, and `right` how many of 100 problems each of its seeds solves."""
    arms = [f"point-{n}" for n in range(len(grid))]
    record = json.loads((write_study(folder, dict(zip(arms, right, strict=True))) / "study.json").read_text())
    record |= {"grid": dict(zip(arms, grid, strict=True)), "varied": list(grid[0])}
    (folder / "study.json").write_text(json.dumps(record))
    return Study(folder)


def test_a_row_for_each_point_and_one_that_failed_holds_up_no_other(tmp_path):
    grid = [{"train.lr": rate} for rate in ("1e-06", "1e-05", "0.1")]
    study = write_sweep(tmp_path, grid, [[50, 52], [60, 70], [1, 2]])
    shutil.rmtree(study.run("point-2", 1).path)
    for seed in study.seeds:
        study.run("point-1", seed).record.write_text(json.dumps({"fingerprints": {}, "settings": {"train.lr": 1e-5}}))
    (table,) = study_tables(study)
    assert [line[:2] for line in table.shown] == [
        ["train.lr", "mgsm strict"],
        ["1e-06", "51.0 [38.3, 63.7]"],
        ["1e-05", "65.0 [1.5, 100.0]"],
        ["0.1", "unfinished"],
        ["base", "40.0 [30.8, 49.8]"],
    ]
    assert [isinstance(row["mgsm lenient"], Best) for row in table.rows] == [False, True, False, False]

    study.run("point-1", 0).record.write_text(json.dumps({"fingerprints": {}, "settings": {"train.lr": 1}}))
    with pytest.raises(UserError, match="differ in train.lr"):
        study_tables(study)


def test_what_was_swept_is_not_unlike_and_there_may_be_no_base(tmp_path):
    study = write_sweep(tmp_path, [{"eval.max_new_tokens": "8"}, {"eval.max_new_tokens": "9"}], [[50], [60]])
    shutil.rmtree(tmp_path / "base")
    settings = {"eval.samples": 1, "eval.max_new_tokens": 9}
    write_evaluation(study.evaluation("point-1", 0), graded("mgsm", 100, en=60), settings=settings)
    (table,) = study_tables(study)
    assert table.shown[2] == ["9", "60.0 [50.2, 69.2]", "60.0 [50.2, 69.2]"] and len(table.rows) == 2


def test_a_large_sweeps_report_names_its_best_points(tmp_path):
    grid = [{"train.lr": f"{rate}e-06", "prompt.system": text} for rate in range(1, 5) for text in ("<b>简短</b>", "")]
    study = write_sweep(tmp_path, grid, [[50 + n] for n in range(8)])
    for arm in study.arms:
        write_lines(study.run(arm, 0).metrics, [{"step": step, "reward": step} for step in (1, 2)])
    main(["report", str(tmp_path)])
    page = (tmp_path / "report.html").read_text()
    assert "lr=4e-06 system=, with 57.0%" in page and "<b>" not in page and "8 of 8 runs" in page
    drawing = base64.b64decode(re.search(r'base64,([^"]+)" alt="Reward"', page)[1]).decode()
    assert drawing.count(">lr=") == 5 and "lr=1e-06" not in drawing and "3 others" in drawing
    assert (tmp_path / "plots" / "by-train-lr-the-mean-of-its-points-within-their-range.pdf").exists()
