"""What people do to a run's folder, and what goes wrong in a run. None of it may lose work or mislabel a result."""

import json
import os
import random
import shutil
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_polygrpo.base.errors import Damaged
from megatron_polygrpo.base.run_folder import RunFolder, step_of
from megatron_polygrpo.evaluation.folder import current_evaluation
from megatron_polygrpo.models.architecture import read_architecture
from megatron_polygrpo.models.checkpoint_format import Checkpoint
from megatron_polygrpo.models.pieces import Box
from tests import forked, tiny
from tests.processes import running, with_text


def train(toy, run, *settings, **options):
    evaluation = [f"eval.benchmarks=toy={toy.parent / 'problems.jsonl'}", "eval.max_new_tokens=6"]
    return forked.polygrpo("train", toy, f"run.dir={run}", "checkpoint.every=1", *evaluation, *settings, **options)


@pytest.fixture(scope="module")
def finished(toy, tmp_path_factory):
    """Four steps in BF16, with the checkpoints of the last two and an evaluation."""
    run = tmp_path_factory.mktemp("finished") / "run"
    train(toy, run, "train.precision=bf16")
    forked.polygrpo("eval", run)
    return run


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def resume(run, *settings, **options):
    return forked.polygrpo("train", run / "config.yaml", *settings, **options)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def saved_steps(run):
    return [step_of(path) for path in RunFolder(run).checkpoints()]


def flip(path, place):
    content = np.memmap(path, mode="r+")
    content[int(place * len(content))] ^= 0x40
    content.flush()


def edit_a_row(folder):
    """One that a model's fingerprint does not sample."""
    (path,) = folder.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors[max(name for name in tensors if "down_proj" in name)][1] += 1
    save_file(tensors, path, {"format": "pt"})


def test_a_finished_run_is_not_relabelled_and_its_record_has_every_steps_settings(run):
    resume(run)
    before = contents(run)
    output = resume(run, "train.lr=1e-2", "train.precision=fp32", status=2)
    assert "train.lr was 0.003" in output and "train.precision was 'bf16'" in output
    resume(run, "parallel.tp=2")
    assert contents(run) == before
    resume(run, "train.lr=1e-2", "train.steps=5")
    first, second = json.loads((run / "run.json").read_text())["history"]
    assert (first["from_step"], first["settings"]["train.lr"]) == (1, 3e-3)
    assert (second["from_step"], second["settings"]["train.lr"]) == (5, 1e-2)


@pytest.mark.parametrize("harm", [edit_a_row, lambda folder: next(folder.glob("*.safetensors")).unlink()])
def test_an_export_is_known_by_its_content(run, harm):
    exported = contents(run / "hf")
    scored = (run / "eval/step-000004/responses.jsonl").read_text()
    harm(run / "hf")
    forked.polygrpo("eval", run / "hf", status=2)
    shutil.rmtree(run / "eval")
    forked.polygrpo("eval", run)
    assert (run / "eval/step-000004/responses.jsonl").read_text() == scored
    assert "set aside" in resume(run)
    assert contents(run / "hf") == exported
    harm(run / "hf")
    shutil.rmtree(run / "checkpoints")
    assert "no longer holds the weights" in resume(run, status=2)
    forked.polygrpo("eval", run, status=2)


def test_a_continued_run_that_stops_early_has_no_stale_export(run):
    exported = contents(run / "hf")
    stop = "from megatron_polygrpo.distributed import signals; from megatron_polygrpo.training import checkpoints as c;"
    stop += "save = c.Saver.save; c.Saver.save = lambda *a: (save(*a), signals._received.append(15))"
    resume(run, "train.steps=9", status=75, prelude=stop)
    assert saved_steps(run)[-1] == 5 and not (run / "hf").exists() and contents(run / "hf-step-000004") == exported


def test_an_edit_to_a_few_rows_of_the_starting_model_is_noticed(toy, tmp_path):
    model = shutil.copytree(toy.parent / "model", tmp_path / "model")
    run = tmp_path / "run"
    train(toy, run, f"model.path={model}", "train.lora_rank=2", "train.steps=1")
    adapter = contents(run / "adapter")
    flip(run / "adapter/adapter_model.safetensors", 0.9)
    resume(run)
    assert contents(run / "adapter") == adapter
    edit_a_row(model)
    assert "model.path's checksum has other content" in resume(run, "train.steps=2", status=2)
    assert "have changed since" in forked.polygrpo("convert", "to-hf", run, tmp_path / "out", status=2)


def test_a_step_that_is_trained_again_replaces_its_export_and_its_scores(run, tmp_path):
    abandoned, metrics = contents(run / "hf"), tiny.metrics(run)
    shutil.rmtree(run / "checkpoints/step-000004")
    assert "set aside in" in resume(run, "train.lr=1e-2")
    forked.polygrpo("convert", "to-hf", run, tmp_path / "direct")
    assert contents(run / "hf") == contents(tmp_path / "direct") != abandoned
    aside = run / "superseded/001"
    assert contents(aside / "hf") == abandoned and tiny.metrics(aside) == metrics
    assert (aside / "rollouts/step-000004.jsonl").exists() and (aside / "eval/step-000004").exists()
    assert "no finished evaluation" in forked.polygrpo("compare", aside / "eval/step-000004", run, status=2)


def test_compare_takes_only_the_newest_models_evaluation_and_names_its_step(finished, run):
    resume(run, "train.steps=5")
    assert "step-000004" in forked.polygrpo("compare", finished, run, status=2)
    forked.polygrpo("eval", run)
    output = forked.polygrpo("compare", finished, run)
    assert "at step 4; B is" in output and "at step 5" in output


def test_a_run_and_its_export_are_one_model_in_bf16(run):
    assert "0 questions to ask" in forked.polygrpo("eval", run / "hf")
    assert not (run / "superseded").exists()


def test_finished_is_finished_without_checkpoints(run):
    shutil.rmtree(run / "checkpoints")
    shutil.rmtree(run / "eval")
    before = [contents(run / "hf"), contents(run / "rollouts"), tiny.metrics(run)]
    assert "from step" not in resume(run)
    assert "no checkpoint to go on from" in resume(run, "train.steps=5", status=2)
    assert [contents(run / "hf"), contents(run / "rollouts"), tiny.metrics(run)] == before
    forked.polygrpo("eval", run)
    assert current_evaluation(RunFolder(run)) == run / "eval/step-000004"


def test_a_flipped_bit_anywhere_in_a_checkpoint_is_noticed_or_harmless(run):
    folder, arch, rng = run / "checkpoints/step-000004", read_architecture(run / "hf"), random.Random(0)

    def read():
        checkpoint = Checkpoint(folder, arch)
        boxes = (
            Box(name, *vars(chunk).values()) for name, entry in checkpoint.tensors.items() for chunk in entry.chunks
        )
        values = [checkpoint.whole_chunk(box).clone() for box in boxes]
        checkpoint.verify()
        return values, checkpoint.manifest

    sound, noticed = read(), 0
    for path in [*folder.iterdir(), *[folder / "__0_0.distcp"] * 20]:
        flip(path, place := rng.random())
        try:
            values, manifest = read()
        except Damaged:
            noticed += 1
        else:
            assert (
                path.suffix == ".distcp"
                and manifest == sound[1]
                and all(map(torch.equal, values, sound[0], strict=True))
            )
        flip(path, place)
    assert noticed > 20


def test_a_resume_falls_back_to_the_newest_sound_checkpoint(run, tmp_path):
    sound = shutil.copytree(run, tmp_path / "sound")
    flip(run / "checkpoints/step-000004/__0_0.distcp", 0.01)
    assert "is damaged where it holds" in forked.polygrpo("convert", "to-hf", run, tmp_path / "out", status=2)
    assert not (tmp_path / "out").exists()
    assert "Going back to the checkpoint before it" in resume(run, "train.steps=5")
    resume(sound, "train.steps=5")
    assert contents(run / "hf") == contents(sound / "hf") and (run / "superseded/001/checkpoints/step-000004").exists()

    for checkpoint in RunFolder(run).checkpoints():
        flip(checkpoint / "config.json", 0.5)
    assert "Every checkpoint" in resume(run, "train.steps=6", status=2)
    assert len(tiny.metrics(run)) == 5 and saved_steps(run) == [4, 5]


@pytest.mark.parametrize("norm_shows_it", [True, False])
def test_a_run_that_diverged_goes_back_to_a_healthy_checkpoint(run, tmp_path, norm_shows_it):
    sound = shutil.copytree(run, tmp_path / "sound")
    blind = "from megatron_polygrpo.learner.state import LearnerState; LearnerState.norm = lambda _: 1"
    settings = ["train.steps=9", "checkpoint.keep=1", "train.tied_keep=1"]
    assert "last healthy checkpoint" in resume(
        run, *settings, "train.lr=1e30", status=1, prelude="" if norm_shows_it else blind
    )
    assert saved_steps(run) == ([4] if norm_shows_it else [4, 5])
    for folder in (run, sound):
        resume(folder, *settings, "train.steps=6", "train.lr=3e-3")
    assert contents(run / "hf") == contents(sound / "hf")


def test_weights_that_blow_up_in_the_last_step_are_not_the_final_model(run):
    final = contents(run / "hf")
    assert "blown up" in resume(run, "train.steps=5", "train.lr=1e30", "checkpoint.keep=1", status=1)
    assert contents(run / "hf") == final and saved_steps(run) == [4]


def test_the_model_may_move_during_a_run(toy, tmp_path):
    model = shutil.copytree(toy.parent / "model", tmp_path / "model")
    (tmp_path / "mover.py").write_text(
        f"import shutil\ndef mover(problem, response):\n    shutil.rmtree({str(model)!r}, True)\n"
        "    return len(response.text)\n"
    )
    train(toy, tmp_path / "run", f"model.path={model}", f"reward.custom={tmp_path / 'mover.py'}:mover", "train.steps=2")
    assert not model.exists() and all(
        (tmp_path / "run/hf" / name).exists() for name in ("config.json", "tokenizer.json")
    )


def test_a_copy_trains_itself_and_prunes_only_its_own_links(finished, run):
    original = contents(finished)
    shutil.rmtree(run / "checkpoints/step-000003")
    (run / "checkpoints/step-000003").symlink_to(finished / "checkpoints/step-000003")
    assert "could not be" not in resume(run, "train.steps=6")
    assert saved_steps(run) == [5, 6] and contents(finished) == original


def test_a_reward_may_move_but_not_change_unnoticed(toy, run, tmp_path):
    moved = tmp_path / "moved.py"
    moved.write_text(f"# A comment.\n{tiny.REWARD}")
    resume(run, f"reward.custom={moved}:letters")
    moved.write_text(tiny.REWARD.replace("12", "13"))
    assert "reward.custom has other content" in resume(run, status=2)
    assert "no change can take effect" in resume(run, "run.allow_changes=reward.custom", status=2)
    resume(run, "run.allow_changes=reward.custom", "train.steps=5")
    assert "reward.custom" in json.loads((run / "run.json").read_text())["changes"][0]
    moved.write_text(tiny.REWARD)
    resume(run, status=2)


def test_training_rewards_never_see_a_benchmark(toy, tmp_path):
    (tmp_path / "bench.jsonl").write_text('{"question": "held out", "answer": "1", "language": "en"}\n')
    (tmp_path / "picky.py").write_text("def picky(problem, _):\n    return int(problem.question[0])\n")
    settings = [f"eval.benchmarks=b={tmp_path / 'bench.jsonl'}", f"reward.custom={tmp_path / 'picky.py'}:picky"]
    train(toy, tmp_path / "run", *settings, "eval.every=1", "train.steps=1")
    assert "eval/b/strict/en" in tiny.metrics(tmp_path / "run")[0]


def test_a_full_disk_is_named(run):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000))"
    output = resume(run, "train.steps=5", "rollout.max_new_tokens=200", status=1, prelude=limit)
    assert "step-000005.jsonl could not be written" in output and "make room" in output


@pytest.mark.parametrize(
    ("hang", "settings", "status", "named"),
    [
        ("time.sleep(999)", ["reward.timeout_seconds=1"], 1, "The custom reward stuck has not returned on"),
        ("os.kill(os.getpid(), 15), time.sleep(999)", [], 75, "The same command resumes"),
        ("re.match('(a+)+b', 'a' * 99)", ["reward.timeout_seconds=2", "run.stall_seconds=1"], 1, "in stuck"),
    ],
    ids=["asleep", "and-told-to-stop", "holding-the-interpreter"],
)
def test_a_reward_that_hangs_ends_the_run(toy, tmp_path, hang, settings, status, named):
    saved = tmp_path / "run/checkpoints/step-000001"
    (tmp_path / "stuck.py").write_text(
        f"import os, re, time\ndef stuck(problem, response):\n    if os.path.exists({str(saved)!r}):\n        {hang}\n"
        "    return len(response.text)\n"
    )
    reward = f"reward.custom={tmp_path / 'stuck.py'}:stuck"
    assert named in train(toy, tmp_path / "run", reward, "train.steps=99", *settings, status=status)
    assert saved_steps(tmp_path / "run")


def test_a_learner_that_is_stuck_in_a_kernel_ends_the_run(toy, tmp_path):
    stuck = "import time, megatron_polygrpo.learner.optimizer as o; o.Optimizer.update = lambda *_: time.sleep(999)"
    assert "rank 0 in <lambda>" in train(toy, tmp_path, "run.stall_seconds=1", status=1, prelude=stuck)


@pytest.mark.parametrize("rank", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_a_frozen_rank_ends_the_run_and_is_named(toy, tmp_path, rank):
    run, log = tmp_path / "run", tmp_path / "log"
    settings = ["train.steps=9999", "parallel.dp=2", "train.lr=1e-5", "run.stall_seconds=4", "checkpoint.every=1"]
    with running(log, "train", toy, f"run.dir={run}", *settings) as process:
        tiny.wait_until(lambda: saved_steps(run), process)
        os.kill(with_text(process.family(), "config.yaml")[0].pid if rank else process.pid, signal.SIGSTOP)
    assert process.returncode and f"Learner rank {rank} has shown no life" in log.read_text() and saved_steps(run)


def test_a_frozen_only_rank_ends_the_run(toy, tmp_path):
    run = tmp_path / "run"
    settings = [f"run.dir={run}", "train.steps=9999", "train.lr=1e-5", "run.stall_seconds=1"]
    process = forked.start(tmp_path / "log", "train", toy, *settings)
    try:
        tiny.wait_until(lambda: tiny.metrics(run))
        os.kill(process.pid, signal.SIGSTOP)
        process.join(60)
        assert process.exitcode and "Learner rank 0 has shown no life" in (tmp_path / "log").read_text()
    finally:
        process.kill()
