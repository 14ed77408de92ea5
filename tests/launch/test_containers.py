"""What a job meets on its node and in an image. No container is started."""

import re
import shlex
import subprocess
from pathlib import Path
from types import SimpleNamespace

from megatron_polygrpo.config.cards import GIB
from megatron_polygrpo.config.reading import load_config
from megatron_polygrpo.launch import doctor
from megatron_polygrpo.launch.node import find_node
from megatron_polygrpo.launch.sbatch import script
from megatron_polygrpo.models.architecture import read_architecture
from megatron_polygrpo.models.locate import find_architecture
from megatron_polygrpo.planning.plan import for_cluster, make_plan


def test_doctor_finds_infiniband_without_its_libraries(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "find_library", lambda name: f"lib{name}.so.1")
    monkeypatch.setattr(doctor, "VERBS_DRIVERS", tmp_path)
    assert doctor._infiniband().level == "problem"
    (tmp_path / "mlx5.driver").touch()
    assert doctor._infiniband().level == "ok"
    assert "rdma-core ibverbs-providers" in (Path(__file__).parents[2] / "launch" / "Dockerfile").read_text()


def test_doctor_compares_the_disk_with_the_plan(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=48 * GIB))
    for recipe, level in (("qwen2.5-0.5b", "ok"), ("qwen2.5-72b", "problem")):
        finding = doctor._disk(tmp_path, doctor._planned_disk(load_config(recipe, [f"run.dir={tmp_path}"])))
        assert finding.level == level and "48 GiB free" in finding.text


def test_a_job_asks_for_more_memory_than_the_estimate_but_no_more_than_a_node_has():
    for node_gib, least, most in (("null", 1.25, 1.5), ("256", 1.0, 1.1)):
        config = for_cluster(load_config("qwen2.5-7b", [f"cluster.node_memory_gib={node_gib}"]))
        plan = make_plan(config, find_architecture(config.model))
        asked = int(re.search(r"--mem=(\d+)G", script([config], [plan], "name"))[1]) * GIB
        assert least * plan.host <= asked <= most * plan.host


def test_the_ranks_that_enroot_counts_are_not_torchruns(toy, monkeypatch):
    environment = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1"}
    monkeypatch.setattr("os.environ", environment)
    config = load_config(str(toy), ["parallel.dp=4"])
    node = find_node(config, gpus=0)
    assert not node.under_torchrun and node.roles.ranks == range(4)


def test_links_are_followed_and_caches_exist_and_last(toy, tmp_path, monkeypatch):
    for name in ("work", "scratch", "blobs", "snapshot", "held-out"):
        (tmp_path / name).mkdir()
    (tmp_path / "work" / "runs").symlink_to(tmp_path / "scratch")
    (tmp_path / "blobs" / "abc").touch()
    (tmp_path / "snapshot" / "model.safetensors").symlink_to(tmp_path / "blobs" / "abc")
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "sets"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", str(tmp_path / "hf"))
    settings = ["cluster.container=image.sqsh", f"model.path={tmp_path / 'snapshot'}", "run.dir=runs/mine"]
    settings += [f"data.validation={tmp_path / 'held-out' / 'problems.csv'}"]
    config = for_cluster(load_config(str(toy), settings))
    text = script([config], [make_plan(config, read_architecture(toy.parent / "model"))], "name")

    preamble = text.partition("\nsave_seconds")[0]
    shown = subprocess.check_output(
        ["bash", "-c", f'{preamble}\necho "$FLASHINFER_WORKSPACE_BASE" "${{polygrpo[@]}}"'], text=True
    )
    kernels, _, mounts, *_ = shlex.split(shown)
    mounted = {pair.partition(":")[0] for pair in mounts.partition("=")[2].split(",")}
    assert {kernels, *(str(tmp_path / name) for name in ("scratch/mine", "blobs", "hf", "sets", "held-out"))} <= mounted
    assert (tmp_path / "hf").is_dir() and Path(kernels).is_dir()
