"""A finished evaluation's scores, by benchmark, language and problem."""

import math
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

import pandas as pd

from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.files import read_json_lines
from megatron_polygrpo.config.settings import EvalConfig, PromptConfig
from megatron_polygrpo.evaluation.benchmarks import COMBINED
from megatron_polygrpo.evaluation.folder import RESPONSES, Row, read_evaluation
from megatron_polygrpo.evaluation.regrading import regraded
from megatron_polygrpo.evaluation.statistics import Estimate, Strata, weighted_mean

MEANS = ("en", "all", "high-resource", "low-resource")
MEASURES = ("strict", "lenient")  # of accuracy
IN_LANGUAGE = "in-language"  # leniently right, and written in the question's language
RATES = (*MEASURES, "format", "too_short", "truncated")
_KEYS = ("condition", "benchmark", "problem", "question_language", "language", "written_in")


class Scores:
    """An evaluation's responses, averaged for each problem and language. To be compared, they are graded again."""

    def __init__(self, folder: Path, regrade: bool = False) -> None:
        self.folder = folder
        self.record = read_evaluation(folder)
        names = {f"prompt.{spec.name}": spec.name for spec in fields(PromptConfig)}
        self.prompt = PromptConfig(
            **{names[key]: value for key, value in self.record["settings"].items() if key in names}
        )
        measures = [*RATES, "tokens", "grading_failed"]
        columns = [*_KEYS, *measures]
        saved = read_json_lines(folder / RESPONSES)
        graded = regraded(saved, self.prompt) if regrade else saved
        rows = [[*(row[column] for column in columns), _obeyed(row), not row["response"].strip()] for row in graded]
        expected = self.record["responses"]
        require(len(rows) == expected, f"{folder / RESPONSES} has {len(rows)} responses, and should have {expected}.")
        self.responses = pd.DataFrame(rows, columns=[*columns, "obeyed", "blank"]).fillna({"language": "free"})
        self.responses["tokens"] = self.responses["tokens"].astype(float)  # an endpoint may count none
        self.responses[IN_LANGUAGE] = self.responses["lenient"] * self.responses["obeyed"]
        self.high_resource = self.record.get("high_resource", EvalConfig().high_resource)
        questions = self.responses.groupby(["benchmark", "problem", "question_language"])
        means = (
            questions[[*measures, "obeyed", IN_LANGUAGE]].mean().assign(passed=questions["strict"].max().astype(float))
        )
        # For each benchmark: a row for each problem, and a column for each measure and language.
        self._grids = {name: means.loc[name].unstack() for name in self.record["questions"]}
        self.weights = {name: {name: 1} for name in self._grids}
        self.weights |= {name: parts for name, parts in COMBINED.items() if parts.keys() <= self._grids.keys()}

    def languages(self, benchmark: str) -> list[str]:
        """Those that every part of it has."""
        return sorted(set.intersection(*(set(self._grids[part]["strict"]) for part in self.weights[benchmark])))

    def means(self) -> Iterator[tuple[str, str]]:
        """Each benchmark, with each of the MEANS that it has the languages for."""
        return ((name, mean) for name in self.weights for mean in MEANS if self.strata(name, mean, "strict"))

    def metrics(self) -> dict[str, float]:
        """Named as mgsm/strict/de and mgsm/lenient/all."""
        measures = ["strict", "lenient", IN_LANGUAGE, "truncated", "too_short"]
        measures += ["passed"] if self.record["settings"]["eval.samples"] > 1 else []
        return {
            f"{benchmark}/{measure}/{languages}": weighted_mean(strata)
            for benchmark in self.weights
            for measure in measures
            for languages in (*MEANS, *self.languages(benchmark))
            if (strata := self.strata(benchmark, languages, measure))
        }

    def measures(self, benchmark: str, languages: str) -> list[str]:
        """Those of accuracy that can be told for these languages."""
        return [measure for measure in (*MEASURES, IN_LANGUAGE) if self.strata(benchmark, languages, measure)]

    def mean(self, benchmark: str, languages: str, measure: str) -> float:
        return weighted_mean(self.strata(benchmark, languages, measure))

    def strata(self, benchmark: str, languages: str, measure: str) -> Strata:
        """Each problem's mean over one language or one of the MEANS.

        Empty if a part has no such language, or if the measure needs a language that the detector does not know.
        """
        weights = self.weights[benchmark]
        strata = []
        for part, weight in weights.items():
            grid = self._grids[part][measure]
            chosen = [code for code in grid if languages in (code, "all", self._resources(code))]
            if not chosen or grid[chosen].isna().to_numpy().any():
                return []
            strata.append((weight / sum(weights.values()), grid[chosen].to_numpy().mean(1)))
        return strata

    def obeyed(self, benchmark: str, languages: str) -> Estimate | str:
        """The share written in the language asked for, or else the question's, over the languages measured."""
        shares = []
        for part in self.weights[benchmark]:
            grid = self._grids[part]["obeyed"]
            shares += [grid[code].mean() for code in grid if languages in (code, "all", self._resources(code))]
        return measured(pd.Series(shares).mean())

    def _resources(self, language: str) -> str:
        return "high-resource" if language in self.high_resource else "low-resource"


def measured(share: float) -> Estimate | str:
    return "unmeasured" if math.isnan(share) else Estimate(float(share))


def _obeyed(row: Row) -> float:
    """NaN where the detector does not know the language. Release 0.1.0 saved only the language written."""
    obeyed = row.get("obeyed", row["written_in"] and row["written_in"] == (row["language"] or row["question_language"]))
    return math.nan if obeyed is None else float(obeyed)
