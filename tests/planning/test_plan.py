import json
import math
import shlex
import subprocess

import pytest

from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.cli import main
from megatron_polygrpo.config.cards import CARDS
from megatron_polygrpo.config.reading import load_config
from megatron_polygrpo.config.recipes import recipe_names
from megatron_polygrpo.config.resolve import replicas
from megatron_polygrpo.config.settings import storable_settings
from megatron_polygrpo.launch.sbatch import MEMORY_MARGIN, script, time_limit_seconds
from megatron_polygrpo.launch.slurm import submit_runs
from megatron_polygrpo.models.architecture import read_architecture
from megatron_polygrpo.models.locate import find_architecture, shipped_shape
from megatron_polygrpo.models.pieces import buckets
from megatron_polygrpo.models.server_shards import server_shard
from megatron_polygrpo.models.weight_map import weight_map
from megatron_polygrpo.planning import memory
from megatron_polygrpo.planning.placement import roles
from megatron_polygrpo.planning.plan import for_cluster, make_plan
from megatron_polygrpo.training.inputs import prepare_inputs
from tests import tiny

RECIPES = [name for name in recipe_names() if name.startswith(("qwen", "llama"))]


def shape_of(recipe):
    return f"model.path={shipped_shape(load_config(recipe).model.path)}"


def plan_json(capsys, *arguments):
    status = 0
    try:
        main(["plan", *arguments, "--json"])
    except SystemExit as stop:
        status = stop.code
    plan = json.loads(capsys.readouterr().out)
    assert status == (0 if plan["fits"] else 1)
    return plan


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_fits_with_no_network(recipe, precision, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    plan = plan_json(capsys, recipe, f"train.precision={precision}")
    assert len(RECIPES) == 11 and plan["fits"] and plan["gpus"] <= 64
    assert 0 < plan["learner_gib_per_gpu"] < plan["peak_gib_per_gpu"] < 79 and plan["seconds_per_step"] > 0
    assert plan["steps"] == (70 if "llama" in recipe else 350)


def test_a_layout_that_cannot_fit_is_refused_and_another_proposed(capsys, tmp_path):
    crowded = ["qwen2.5-7b", shape_of("qwen2.5-32b"), f"run.dir={tmp_path / 'run'}"]
    assert not plan_json(capsys, *crowded)["fits"]
    with pytest.raises(UserError, match="A GPU needs .* GiB, and an h100 has 79"):
        submit_runs([load_config(crowded[0], crowded[1:])], tmp_path / "run")
    assert not (tmp_path / "run").exists()
    proposed = plan_json(capsys, *crowded, "--gpus", "24")
    assert proposed["fits"] and proposed["gpus"] == 24 and plan_json(capsys, *crowded, *proposed["proposal"])["fits"]
    assert "No layout" in refusal(capsys, "plan", *crowded, "--gpus=2")
    assert "no FP8" in plan_json(capsys, *crowded, "cluster.gpu=a100", "train.precision=fp8")["problems"][-1]


@pytest.fixture
def gpu_job(toy, tmp_path):
    def make(*settings):
        config = for_cluster(
            load_config(str(toy), ["run.device=auto", "rollout.backend=auto", f"run.dir={tmp_path}", *settings])
        )
        return config, make_plan(config, read_architecture(toy.parent / "model"))

    return make


def test_a_job_asks_for_gpus_though_the_login_node_has_none(gpu_job):
    config, plan = gpu_job("parallel.dp=16", "cluster.account=lab", "cluster.directives=[--qos=high]")
    text = script([config], [plan], "a name\n#SBATCH --wrap=x")
    for line in ("--nodes=2", "--gres=gpu:8", "--account=lab", "--qos=high", f"--signal=B:USR1@{plan.lead_seconds}"):
        assert f"\n#SBATCH {line}\n" in text
    assert all(f"\n  {word}\n" in text for word in ("run.device=cuda", "train.precision=bf16", "rollout.transport=ipc"))
    assert "\n#SBATCH --wrap" not in text
    assert f"--mem={math.ceil(MEMORY_MARGIN * plan.host / 2**30)}G" in text


@pytest.mark.parametrize("runtime", ["pyxis", "apptainer"])
def test_a_container_gets_the_folders_that_the_run_needs(gpu_job, toy, tmp_path, runtime):
    config, plan = gpu_job("cluster.container=/images/my image.sif", f"cluster.runtime={runtime}")
    text = script([config, config], [plan, plan], "name")
    subprocess.run(["bash", "-n"], input=text, text=True, check=True)
    command = shlex.split(text.split("\npolygrpo=(")[1].split(")\n")[0])
    assert command[-1] == "polygrpo" and any(word.endswith("/images/my image.sif") for word in command)
    assert (
        str(toy.parent) in " ".join(command)
        and str(tmp_path) in " ".join(command)
        and "--array=0-1%4" in text
        and "%A_%a.log" in text
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("cluster.account=a\nrm", "cluster.account"),
        ("cluster.directives=qos high", "one long option"),
        ("cluster.directives=--nodes=3", "the plan decides"),
        ("cluster.time=4h", "is not a time"),
        ("cluster.time=1:00", "leaves no time to train"),
    ],
)
def test_bad_cluster_settings_are_refused(gpu_job, setting, message):
    config, plan = gpu_job(setting)
    with pytest.raises(UserError, match=message):
        script([config], [plan], "name")


def test_time_limits_read_as_slurm_reads_them():
    forms = {"90": 5400, "2:30": 150, "1:02:03": 3723, "2-3": 183600, "1-0:30": 88200, "1-0:0:5": 86405}
    assert {text: time_limit_seconds(text) for text in forms} == forms


def test_roles_take_the_gpus_in_order(gpu_job):
    shared, plan = gpu_job("parallel.tp=4", "parallel.dp=4", "rollout.tp=4", "rollout.replicas=4")
    assert plan.nodes == 2 and roles(shared, 1, 2, 8) == (range(8, 16), {2: 0, 3: 4})
    apart, plan = gpu_job("parallel.dp=5", "rollout.tp=2", "rollout.replicas=3", "rollout.placement=separate")
    assert [roles(apart, node, plan.nodes, 8) for node in (0, 1)] == [(range(5), {0: 6}), (range(0), {1: 0, 2: 2})]
    with pytest.raises(UserError, match="needs 12 GPUs .* there are 8"):
        roles(apart, 0, 1, 8)


def test_doctor_recognises_the_wrong_apex_and_a_missing_sglang(tmp_path, monkeypatch):
    (tmp_path / "apex").mkdir()
    (tmp_path / "apex" / "__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    lines = tiny.polygrpo("doctor", "rollout.python=/no/python", "run.dir=/proc/run", status=1).stdout.splitlines()
    assert [line.split()[1] for line in lines if line.startswith("problem")] == ["apex", "SGLang", "Disk"]
    assert any("pip uninstall apex" in line for line in lines)


def test_replicas_fill_shared_gpus(gpu_job):
    assert replicas(gpu_job("parallel.dp=4")[0]) == 4 and replicas(gpu_job("parallel.dp=4", "rollout.tp=2")[0]) == 2
    assert replicas(gpu_job("parallel.dp=4", "rollout.placement=separate")[0]) == 1


def test_offloading_is_timed_and_is_no_more_than_the_cache_needs(capsys):
    def offload(*settings):
        return plan_json(capsys, "qwen2.5-7b", *settings)["seconds"]["offload"]

    assert (
        0
        == offload("cluster.gpu=b200")
        < offload("rollout.max_new_tokens=4096")
        < offload("rollout.max_new_tokens=8192")
    )


def test_fp8_pays_for_quantising_the_weights_in_each_micro_batch(capsys):
    def gain(tokens):
        settings = ["qwen2.5-1.5b", f"train.micro_batch_tokens={tokens}", "train.questions_per_step=2048"]
        bf16, fp8 = (plan_json(capsys, *settings, f"train.precision={name}") for name in ("bf16", "fp8"))
        return bf16["seconds"]["learn"] / fp8["seconds"]["learn"]

    assert gain(2048) < 1 < gain(4096) < gain(8192)
    assert (
        "no blockwise"
        in plan_json(capsys, "qwen2.5-0.5b", "cluster.gpu=l40s", "train.precision=fp8", "train.fp8_recipe=blockwise")[
            "problems"
        ][0]
    )


def test_lora_fits_7b_on_one_card_and_72b_on_one_node(capsys):
    assert plan_json(capsys, "qwen2.5-7b-lora")["gpus"] == 1
    plan = plan_json(capsys, "qwen2.5-72b", "train.lora_rank=32", "--gpus", "8")
    assert plan["fits"] and plan["nodes"] == 1 and plan["learner_gib"]["reference"] == 0 and plan["checkpoint_gib"] < 5


def test_72b_has_a_layout_on_nodes_of_four(capsys):
    plan = plan_json(capsys, "qwen2.5-72b", "cluster.gpus_per_node=4", "--gpus", "64")
    assert plan["fits"] and plan["nodes"] == 16 and "rollout.tp=4" in plan["proposal"]


def test_the_limit_that_is_broken_is_named(capsys):
    with pytest.raises(SystemExit):
        main(["plan", "qwen2.5-7b", "cluster.node_memory_gib=20", "--gpus", "8"])
    assert "host memory" in (message := capsys.readouterr().err) and "A GPU needs" not in message


def test_local_problems_are_counted_and_only_checkpoints_that_will_exist(capsys, toy):
    mine = ["qwen2.5-7b", f"data.train={toy.parent / 'problems.jsonl'}", "train.questions_per_step=4"]
    short, long = plan_json(capsys, *mine), plan_json(capsys, *mine, "checkpoint.every=1")
    assert (short["training_problems"], short["steps"]) == (13, 15)
    assert long["disk_gib"] - short["disk_gib"] == pytest.approx(2 * short["checkpoint_gib"], abs=0.1)


def test_refills_are_counted(capsys):
    plain = plan_json(capsys, "qwen2.5-7b", "variants/dapo", "method.max_refills=0", "--tied=0.7")
    refilled = plan_json(capsys, "qwen2.5-7b", "variants/dapo", "--tied=0.7")
    assert refilled["batches_per_step"] == pytest.approx(4, abs=0.1)  # three give 230 of the 256 mixed groups
    assert refilled["seconds"]["sample"] == pytest.approx(4 * plain["seconds"]["sample"], rel=0.05)
    assert refilled["seconds"]["learn"] > 2 * plain["seconds"]["learn"]
    assert plan_json(capsys, "qwen2.5-7b", "variants/dapo", "--tied=1")["batches_per_step"] == 10


def test_lengths_are_taken_from_a_run_or_given_as_a_range(capsys, tmp_path):
    assumed = plan_json(capsys, "qwen3-4b")
    given = plan_json(capsys, "qwen3-4b", "--response-tokens=9000")
    least, most = assumed["range"]["gpu_hours"]
    assert 5 * least < assumed["gpu_hours"] < given["gpu_hours"] < most and "range" not in given
    main(["plan", "qwen3-4b"])
    assert f"{least:g} to {most:g} GPU-hours" in capsys.readouterr().out

    settings = storable_settings(load_config("qwen3-4b"))
    step = {"prompt_length": 160, "response_length": 9000, "tied": 0.5, "truncated": 0.2}
    (tmp_path / "run.json").write_text(json.dumps({"format": 3, "settings": settings, "fingerprints": {}}))
    (tmp_path / "metrics.jsonl").write_text(json.dumps(step) + "\n")
    for naming in (f"--like={tmp_path}", f"run.dir={tmp_path}"):
        assert plan_json(capsys, "qwen3-4b", naming)["gpu_hours"] == given["gpu_hours"]
    assert "range" in plan_json(capsys, "qwen3-4b", f"run.dir={tmp_path}", "rollout.max_new_tokens=20000")


def test_shards_cut_the_bytes_and_requests_and_carrying_cuts_the_rounds():
    def planned(recipe, *settings):
        config = for_cluster(load_config(recipe, settings))
        arch = find_architecture(config.model)
        return config, arch, make_plan(config, arch)

    assert planned("qwen2.5-7b")[2].publish_bytes == 0
    config, arch, plan = planned("qwen2.5-72b")
    share = memory.sampler_weights(config, arch)
    assert plan.publish_bytes == pytest.approx(0.75 * share, 1e-6)
    sizes = {weight.name: 2 * math.prod(server_shard(weight, arch, 0, 8).shape) for weight in weight_map(arch)}
    around_the_buckets = 7  # flush, sleep, begin, end, version, checksums and wake
    assert len(buckets(sizes, memory.bucket_bytes(config, arch, CARDS["h100"].memory))) + around_the_buckets <= 30
    fast = planned("qwen2.5-72b", "variants/fast")[2]
    assert fast.rounds < plan.rounds / 2 and fast.seconds.step < plan.seconds.step < plan.stock.step == fast.stock.step

    config, arch, plan = planned("qwen2.5-7b", "rollout.placement=separate")
    bucket = memory.bucket_bytes(config, arch, CARDS["h100"].memory)
    assert 2**30 < bucket <= (CARDS["h100"].memory - sum(plan.sampler)) / 2


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        main([*map(str, arguments)])
    return capsys.readouterr().err


def test_submit_takes_the_layout_that_the_plan_proposes(capsys):
    proposal = plan_json(capsys, "qwen2.5-7b", "--gpus=16")["proposal"]
    main(["submit", "qwen2.5-7b", "--gpus=16", "--dry-run"])
    script = capsys.readouterr().out
    main(["submit", "qwen2.5-7b", *proposal, "--dry-run"])
    assert script == capsys.readouterr().out and "#SBATCH --nodes=2" in script
    assert (
        "rollout.placement=separate"
        in plan_json(capsys, "qwen2.5-3b", "rollout.max_staleness=1", "--gpus=8")["proposal"]
    )


def test_where_nothing_fits_all_that_the_plan_advises_does(capsys):
    advice = refusal(capsys, "plan", "qwen2.5-7b", "--gpus=1").partition("any one of these:\n")[2].splitlines()
    assert advice[0].split() == ["train.lora_rank=32", "--gpus", "1"] and len(advice) > 1
    assert all(plan_json(capsys, "qwen2.5-7b", *line.split())["fits"] for line in advice)
    assert plan_json(capsys, "qwen2.5-7b", "parallel.tp=1", "parallel.dp=8", "train.micro_batch_tokens=65536")[
        "would_fit"
    ] == ["--gpus 8"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("cluster.time=1:00", "leaves no time to train"),
        ("cluster.directives=--nodes=3", "the plan decides"),
        ("run.dir=a\\b", "backslash"),
        ("run.dir=other", "holds hf but is not a run"),
        ("run.dir=begun", "run.seed was 1"),
        ("data.train=missing.jsonl", "matches no file"),
        ("data.validation=missing.jsonl", "matches no file"),
        ("train.questions_per_step=256", "13 usable problems"),
        ("reward.custom=missing.py:f", "missing.py"),
    ],
)
def test_the_plan_refuses_what_submit_would(toy, tmp_path, monkeypatch, capsys, setting, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("shutil.which", lambda name: name)  # each is refused before sbatch is called
    (tmp_path / "other/hf").mkdir(parents=True)
    if setting == "run.dir=begun":
        (tmp_path / "begun").mkdir()
        prepare_inputs(load_config(str(toy), [setting, "run.seed=1"]))
        (tmp_path / "begun/metrics.jsonl").write_text(
            '{"step": 1, "prompt_length": 9, "response_length": 9, "tied": 0}\n'
        )
    planned = refusal(capsys, "plan", toy, setting)
    assert message in planned and planned.endswith(refusal(capsys, "submit", toy, setting))
