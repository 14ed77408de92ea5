import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from megatron_polygrpo.config import resolve
from megatron_polygrpo.config.cards import CARDS
from megatron_polygrpo.config.reading import load_config, recipe_names
from megatron_polygrpo.config.resolve import check_sglang, resolve_auto
from megatron_polygrpo.models.locate import Model, find_architecture, locate_model, shipped_shape
from megatron_polygrpo.planning.memory import SAMPLER_OVERHEAD, kv_bytes_per_token, sampler_memory
from megatron_polygrpo.planning.plan import for_cluster
from megatron_polygrpo.rollout import supervisor, transports
from megatron_polygrpo.rollout.sglang_install import SGLANG_VERSION, inspect_sglang
from tests.sglang_envs import sglang_python

H100 = CARDS["h100"].memory
PARSE = """
import argparse, json, pathlib, runpy, sys
runpy.run_path(pathlib.Path(sys.argv[1]).with_name("sglang_cpu.py"))["install"]()
from sglang.srt.server_args import ServerArgs
ServerArgs.add_cli_args(parser := argparse.ArgumentParser(allow_abbrev=False))
parsed = [ServerArgs.from_cli_args(parser.parse_args(arguments)) for arguments in json.load(sys.stdin)]
print(json.dumps([[args.tp_size, args.base_gpu_id, args.enable_memory_saver] for args in parsed]))
"""


def on_gpus(recipe, *settings):
    config = for_cluster(load_config(recipe, settings))
    folder = shipped_shape(config.model.path)
    return config, folder and Model(folder, find_architecture(config.model))


def test_sglang_parses_every_recipes_server_command(toy):
    """The quickstart's model has no shipped shape, so a tiny one stands in for it."""
    commands, expected = [], []
    for recipe in set(recipe_names()) - {"defaults", "paper"}:
        if not recipe.startswith("variants/"):
            config, model = on_gpus(recipe, "run.device=cuda", "rollout.backend=sglang", "train.precision=bf16")
            model = model or locate_model(str(toy.parent / "model"))
            commands.append(supervisor.server_arguments(config, model, 0, H100))
            expected.append([config.rollout.tp, 0, True])
    command = [sglang_python(), "-c", PARSE, supervisor.__file__]
    result = subprocess.run(command, input=json.dumps(commands), capture_output=True, text=True)
    assert len(commands) > 10 and result.stdout.splitlines()[-1:] == [json.dumps(expected)], result.stderr


def test_a_replacement_beside_the_learner_gets_the_planned_cache(tmp_path):
    config, model = on_gpus("qwen2.5-72b")
    options = dict(word.split("=") for word in supervisor.server_arguments(config, model, 0, H100) if "=" in word)
    planned = sampler_memory(config, model.arch, H100)
    cache = int(options["--max-total-tokens"]) * kv_bytes_per_token(config, model.arch)
    assert cache == pytest.approx(planned.kv_cache, rel=1e-3)
    free = planned.weights + planned.kv_cache + SAMPLER_OVERHEAD  # all that the sleeping learner leaves
    assert float(options["--mem-fraction-static"]) * free - planned.weights >= cache
    server = SimpleNamespace(config=config, arch=model.arch, python=sys.executable, host="127.0.0.1")
    environment = supervisor.ServerSupervisor._environment(server, "key", str(tmp_path))
    assert environment["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] == "0"


def test_a_server_on_a_gpu_finds_its_own_cuda_runtime():
    install = inspect_sglang(sglang_python())
    assert install.version == SGLANG_VERSION and (install.cuda_libraries / "libcudart.so.13").exists()


@pytest.mark.parametrize(
    ("setting", "theirs", "backend"),
    [
        ("rollout.placement=separate", {}, "nccl"),
        ("rollout.placement=separate", {"torch": "2.16.0"}, "gloo"),
        ("rollout.placement=separate", {"nccl": "2.28.9"}, "gloo"),
        ("rollout.urls=http://127.0.0.1:1", {}, "gloo"),
    ],
)
def test_weights_go_by_nccl_only_where_both_sides_are_known_to_fit(monkeypatch, setting, theirs, backend):
    def inspect(python):
        return inspect_sglang(python)._replace(**theirs if python == sglang_python() else {})

    monkeypatch.setattr(transports, "inspect_sglang", inspect)
    config, _ = on_gpus("qwen2.5-0.5b", setting, f"rollout.python={sglang_python()}")
    assert transports.broadcast_backend(config) == backend


@pytest.mark.parametrize(("device", "backend"), [("cuda", "sglang"), ("cpu", "embedded")])
def test_the_sglang_that_is_installed_with_the_package_needs_no_setting(monkeypatch, tmp_path, device, backend):
    monkeypatch.setattr(resolve, "BUNDLED_SGLANG", tmp_path / "python")
    (tmp_path / "python").touch()
    config = load_config("qwen2.5-0.5b", ["rollout.backend=auto"])
    resolve_auto(config, device)
    check_sglang(config)
    assert config.rollout.backend == backend and config.rollout.python is None
    assert resolve.sglang_python(config.rollout) == str(tmp_path / "python")
