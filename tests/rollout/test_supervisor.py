import subprocess

from megatron_polygrpo.config.reading import load_config
from megatron_polygrpo.config.resolve import resolve_auto
from megatron_polygrpo.models.locate import locate_model
from megatron_polygrpo.rollout import supervisor
from megatron_polygrpo.rollout.sglang_install import inspect_sglang
from megatron_polygrpo.rollout.transports import broadcast_backend
from tests.sglang_envs import sglang_python

PARSE = """
import argparse, pathlib, runpy, sys
runpy.run_path(pathlib.Path(sys.argv[1]).with_name("sglang_cpu.py"))["install"]()
from sglang.srt.server_args import ServerArgs
ServerArgs.add_cli_args(parser := argparse.ArgumentParser(allow_abbrev=False))
args = parser.parse_args(sys.argv[2:])
print(args.tp_size, args.base_gpu_id, args.enable_memory_saver and args.disable_prefill_cuda_graph)
"""


def test_sglang_knows_the_arguments_of_a_server_on_gpus(toy):
    settings = ["rollout.backend=sglang", "parallel.dp=4", "rollout.tp=2", "rollout.memory_fraction=0.5"]
    config = load_config(str(toy), settings)
    resolve_auto(config, "cuda")
    arguments = supervisor.server_arguments(config, locate_model(config.model.path), first_gpu=2)
    command = [sglang_python(), "-c", PARSE, supervisor.__file__, *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout.split()[-3:] == ["2", "2", "True"], result.stderr


def test_a_server_on_a_gpu_finds_its_own_cuda_runtime():
    install = inspect_sglang(sglang_python())
    assert install.version == "1.0.1" and (install.cuda_libraries / "libcudart.so.13").exists()


def test_weights_go_by_nccl_only_where_both_have_the_same(toy):
    settings = ["rollout.backend=sglang", "rollout.placement=separate", f"rollout.python={sglang_python()}"]
    config = load_config(str(toy), settings)
    resolve_auto(config, "cuda")
    assert broadcast_backend(config) == "nccl"
