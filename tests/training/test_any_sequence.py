"""Random sequences of what people do to a run. After each, every export and score is of the weights that it names.

The oracle shares no code with the package. On the embedded sampler a run's weights follow from the rates of its steps,
so an export or a score is right if it equals every other with the same history of rates, and differs from the rest.
"""

import hashlib
import itertools
import json
import random
import shutil
from pathlib import Path

import pytest

from tests import forked, tiny

RATES = (2e-2, 3e-2)
REEXPORT = "import os, sys\nsys.path.append(os.path.dirname(__file__))\nfrom reward_helper import letters\n"
# The tiny model never answers rightly, so its held-out answers get verdicts that differ from step to step.
VERDICTS = """if True:
    from megatron_polygrpo.evaluation import evaluator
    evaluator.is_leniently_right = lambda _, response: response.completion.tokens.sum().item() % 2 == 0
"""
STOP_AFTER_A_STEP = """if True:
    import os, signal
    from megatron_polygrpo.training.metrics_logger import MetricsLogger
    log = MetricsLogger.log
    MetricsLogger.log = lambda *arguments: (log(*arguments), os.kill(os.getpid(), signal.SIGTERM))[0]
"""
CTRL_C_IN_THE_SWAP = """if True:
    import pathlib
    rename = pathlib.Path.rename
    def interrupted(path, target):
        if path.name.endswith(".partial"):
            raise KeyboardInterrupt
        return rename(path, target)
    pathlib.Path.rename = interrupted
"""


def digest(paths):
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()


class Researcher:
    def __init__(self, toy, folder, seed):
        self.toy, self.folder, self.rng, self.names = toy, folder, random.Random(seed), itertools.count()
        self.run, self.steps = folder / "run", 1
        self.weights, self.answers = {}, {}  # by history
        self.finished = set()  # the exports and rollouts that have existed in this folder, and may never be lost
        self.damaged, self.left_behind = set(), {}
        self.swapped = set()  # the weights that were put in an export's place
        self.top_k = 200  # of validation
        self.reward = folder / "reward.py"
        self.helper = folder / "reward_helper.py"
        self.reward.write_text(REEXPORT)
        self.helper.write_text(tiny.REWARD)

    def history(self, step):
        rates = tuple(row["lr"] for row in tiny.metrics(self.run))
        assert len(rates) >= step, "a result names a step that the run does not have"
        return rates[:step]

    def checkpoints(self):
        return sorted(self.run.glob("checkpoints/step-*"))

    def exported(self, folder):
        return json.loads((folder / "trained.json").read_text())["step"] if folder.exists() else 0

    def is_damaged(self, checkpoint):
        return digest(checkpoint.iterdir()) in self.damaged

    def command(self, rate=None):
        settings = [f"train.steps={self.steps}", f"train.lr={rate or self.rng.choice(RATES)}", "checkpoint.every=1"]
        settings += [f"eval.top_k={self.top_k}"]
        if (self.run / "config.yaml").exists():
            return ["train", self.run / "config.yaml", *settings]
        settings += [
            f"eval.benchmarks=toy={self.toy.parent / 'problems.jsonl'}",
            "eval.max_new_tokens=4",
            "eval.limit=4",
            "data.validation=0.2",
            f"reward.custom={self.reward}:letters",
        ]
        settings += [
            "eval.temperature=1",
            "train.precision=bf16",
            "train.questions_per_step=2",
            "train.max_tied_steps=999",
        ]
        return ["train", self.toy, f"run.dir={self.run}", *settings]

    def train(self):
        self.steps += self.rng.choice([0, 1, 2])
        checkpoints, exported = self.checkpoints(), self.exported(self.run / "hf")
        status, output = forked.attempt(*self.command(), prelude=VERDICTS)
        if "no change can take effect" in output:
            assert status == 2 and len(tiny.metrics(self.run)) == self.steps, output
            status, output = forked.attempt(*self.command(self.history(self.steps)[-1]), prelude=VERDICTS)
        if status:
            all_damaged = checkpoints and all(map(self.is_damaged, checkpoints))
            assert status == 2 and (all_damaged or (exported and not checkpoints)), output
            self.start_another()
        else:
            assert len(tiny.metrics(self.run)) == self.exported(self.run / "hf") == self.steps, output
            assert not self.is_swapped(self.run / "hf"), "it says that the model is there"
            assert (
                json.loads((self.run / "run.json").read_text())["settings"]["train.lr"] == self.history(self.steps)[-1]
            )
            self.check_best()

    def stop_early(self):
        self.steps += 2
        status, _ = forked.attempt(*self.command(), prelude=VERDICTS + STOP_AFTER_A_STEP)
        assert status != 75 or not (self.run / "hf").exists(), "hf/ is not the run's model"

    def swap_weights(self):
        for path in self.run.glob("hf/*.safetensors"):
            self.finished.discard(digest([path]))
            content = bytearray(path.read_bytes())
            content[-2 * self.rng.randrange(1, 2000)] ^= 1
            path.write_bytes(content)
            self.swapped.add(digest([path]))

    def is_swapped(self, folder):
        return digest(folder.glob("*.safetensors")) in self.swapped

    def edit_reward(self):
        if tiny.metrics(self.run):
            self.helper.write_text(tiny.REWARD.replace("12", "120"))
            self.steps += 1
            status, output = forked.attempt(*self.command())
            assert status == 2 and (not self.checkpoints() or "reward.custom has other content" in output), output
            self.helper.write_text(tiny.REWARD)

    def validate_otherwise(self):
        self.top_k = 100 if self.top_k == 200 else 200
        self.train()

    def kill(self):
        self.steps += 2
        process = forked.start(self.folder / "log", *self.command(), prelude=VERDICTS)
        process.join(self.rng.uniform(0.2, 2))
        process.kill()
        process.join()

    def roll_back(self):
        for newest in self.checkpoints()[1:][-1:]:
            shutil.rmtree(newest)

    def delete(self):
        name = self.rng.choice(["checkpoints", "hf", "eval"])
        if name == "hf":
            self.finished.discard(digest(self.run.glob("hf/*.safetensors")))
        shutil.rmtree(self.run / name, ignore_errors=True)

    def damage(self):
        if checkpoints := self.checkpoints():
            checkpoint = self.rng.choice(checkpoints)
            path = self.rng.choice([checkpoint / "__0_0.distcp", self.rng.choice(sorted(checkpoint.iterdir()))])
            content = bytearray(path.read_bytes())
            content[self.rng.randrange(len(content))] ^= 1 << self.rng.randrange(8)
            path.write_bytes(content)
            self.damaged.add(digest(checkpoint.iterdir()))

    def copy(self):
        if self.run.exists():
            self.left_behind = {self.run: digest(filter(Path.is_file, self.run.rglob("*")))}
            self.run = shutil.copytree(self.run, self.folder / f"copy-{next(self.names)}", symlinks=True)

    def move(self):
        if self.run.exists():
            self.run = self.run.rename(self.folder / f"moved-{next(self.names)}")

    def evaluate(self):
        target = self.rng.choice([self.run, *self.run.glob("hf*"), *self.checkpoints()])
        status, output = forked.attempt("eval", target, "eval.top_k=null")
        has_model = self.checkpoints() or (self.run / "hf").exists()
        newest = max((int(path.name[5:]) for path in self.checkpoints()), default=0)
        if self.is_swapped(
            self.run / "hf" if target == self.run and self.exported(self.run / "hf") > newest else target
        ):
            assert status == 2, output
            return
        assert not status or not has_model or any(map(self.is_damaged, self.checkpoints())), output

    def export(self):
        if checkpoints := self.checkpoints():
            checkpoint, out = self.rng.choice(checkpoints), self.folder / f"export-{next(self.names)}"
            status, output = forked.attempt("convert", "to-hf", checkpoint, out)
            assert not status or (self.is_damaged(checkpoint) and not out.exists()), output
            if not status:
                forked.attempt("convert", "to-hf", checkpoint, out, "--overwrite", prelude=CTRL_C_IN_THE_SWAP)
                self.check_export(out)

    def start_another(self):
        self.run, self.steps, self.finished = self.folder / f"run-{next(self.names)}", 1, set()

    def check_export(self, folder):
        history, found = self.history(self.exported(folder)), digest(folder.glob("*.safetensors"))
        assert self.weights.setdefault(history, found) == found, f"{folder} is not the model of its step"
        assert list(self.weights.values()).count(found) == 1, f"{folder} is the model of another history"

    def check_best(self):
        scored = {}
        for checkpoint in self.checkpoints():
            if (folder := self.run / "validation" / checkpoint.name).exists():
                top_k = json.loads((folder / "evaluation.json").read_text())["settings"]["eval.top_k"]
                scored[checkpoint.name] = top_k, json.loads((folder / "scores.json").read_text())["validation/lenient"]
        if f"step-{self.steps:06}" in scored:
            rivals = [name for name in scored if scored[name][0] == scored[max(scored)][0]]
            assert (self.run / "checkpoints/best").readlink().name == max(rivals, key=scored.get)

    def check_record(self):
        for row in tiny.metrics(self.run):
            rate = used = None
            for entry in json.loads((self.run / "run.json").read_text())["history"]:
                rate = entry["settings"].get("train.lr", rate)
                used = rate if entry["from_step"] <= row["step"] else used
            assert used == row["lr"], f"the record has another rate for step {row['step']}"

    def check(self):
        self.check_record()
        for folder in self.run.glob("hf*"):
            if not self.is_swapped(folder):
                self.check_export(folder)
        for folder in self.run.glob("eval/step-*"):
            if (folder / "evaluation.json").exists() and (
                record := json.loads((folder / "evaluation.json").read_text())
            )["finished"]:
                _, step, *way = folder.name.split("-")  # how it was sampled, if not as the run's config says
                found = (record["identity"], digest([folder / "responses.jsonl"]))
                assert self.answers.setdefault((self.history(int(step)), *way), found) == found, folder
                assert len({key[0] for key, (identity, _) in self.answers.items() if identity == found[0]}) == 1, folder
        present = {digest(folder.glob("*.safetensors")) for folder in self.run.rglob("hf*")}
        present |= {digest([path]) for path in self.run.rglob("rollouts/step-*.jsonl")}
        assert self.finished <= present, "an export or a step's rollouts is lost"
        self.finished = present
        for run, before in self.left_behind.items():
            assert digest(filter(Path.is_file, run.rglob("*"))) == before, "working on a copy changed the original"


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("seed", "operations"), [(0, 40), pytest.param(1, 500, marks=pytest.mark.slow)])
def test_nothing_is_lost_or_mislabelled(toy, tmp_path, seed, operations):
    researcher = Researcher(toy, tmp_path, seed)
    odds = {
        "train": 6,
        "kill": 2,
        "roll_back": 2,
        "delete": 1,
        "damage": 1,
        "copy": 1,
        "move": 1,
        "evaluate": 4,
        "export": 1,
        "stop_early": 1,
        "swap_weights": 1,
        "edit_reward": 1,
        "validate_otherwise": 1,
    }
    names = [*odds, *random.Random(seed).choices(list(odds), list(odds.values()), k=operations - len(odds))]
    random.Random(seed).shuffle(names)
    for name in ["train", *names]:
        print(name, researcher.run.name, researcher.steps)
        getattr(researcher, name)()
        researcher.check()
    assert len(researcher.weights) > 5 and len(researcher.answers) > 2
