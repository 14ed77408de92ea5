"""Takes the head's functions through Inductor and Triton to machine code, for cards that need not be there.

Its arguments are compute capabilities, such as 90. It prints what it found about each kernel, as JSON.
"""

import json
import re
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config, scheduler
from torch._inductor.codecache import PyCodeCache
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import hints, triton_helpers, triton_heuristics
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.utils import _triton
from triton.backends.compiler import GPUTarget

from megatron_polygrpo.learner.head import _logit_grad, _moments

TOKENS, VOCABULARY = 1024, 76032  # a chunk of Qwen2.5-7B's head at TP 2


def pretend_card(capability):
    """Answers what Inductor asks of a device, and keeps it from loading a kernel onto one."""
    card = SimpleNamespace(
        name=f"sm_{capability}",
        major=capability // 10,
        minor=0,
        gcnArchName="",
        multi_processor_count=108,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=32,
        total_memory=80 << 30,
        L2_cache_size=40 << 20,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=163 << 10,
        shared_memory_per_multiprocessor=164 << 10,
    )
    backend = triton.compiler.compiler.make_backend(GPUTarget("cuda", capability, 32))
    device = {"get_device_properties": card, "current_device": 0}
    answers = {
        torch.cuda: device | {"get_device_capability": (card.major, 0), "is_bf16_supported": True},
        CudaInterface.Worker: device,
        CudaInterface: device
        | {"get_compute_capability": capability, "is_bf16_supported": True, "raise_if_triton_unavailable": None},
        _triton: {"has_triton": True, "triton_hash_with_backend": card.name, "triton_backend": backend},
        scheduler: {"has_triton": True},
        triton_helpers: {"set_driver_to_gpu": None},
        triton_heuristics.CachingAutotuner: {"_make_launchers": None, "_dynamic_scale_rblock": None},
    }
    for owner, values in answers.items():
        for name, value in values.items():
            patch.object(owner, name, return_value=value, create=True).start()
    hints.DeviceProperties.create.cache_clear()


def triton_sources(function, vectors):
    """As in training, the number of tokens is symbolic and the vocabulary is not."""
    mode = FakeTensorMode(shape_env=ShapeEnv())
    sizes = StatelessSymbolicContext(dynamic_sizes=[DimDynamic.DYNAMIC])
    tokens = mode.from_tensor(torch.empty(TOKENS), symbolic_context=sizes).shape[0]
    with mode, torch.device("cuda:0"):
        inputs = [torch.empty(tokens, VOCABULARY, dtype=torch.bfloat16), torch.empty(1)]
        inputs += [torch.empty(tokens) for _ in range(vectors)]

        def as_tuple(*arguments):
            return tuple(torch.utils._pytree.tree_leaves(function(*arguments)))

        graph = make_fx(torch.func.functionalize(as_tuple), select_decomp_table())(*inputs)
    with V.set_fake_mode(mode), V.set_debug_handler(DebugContext()):
        lowering = GraphLowering(graph, example_inputs=inputs, shape_env=mode.shape_env, is_inference=True)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            module = lowering.codegen()[0].value
    return re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)'''", module, re.DOTALL)


def machine_code(name, source, capability):
    kernel = getattr(PyCodeCache.load(source), name)
    meta, launch = kernel.triton_meta, kernel.configs[0]
    constants = meta["constants"] | {key: value for key, value in launch.kwargs.items() if key in kernel.fn.arg_names}
    program = triton.compiler.ASTSource(kernel.fn, meta["signature"], constants, meta["configs"][0])
    return triton.compile(program, GPUTarget("cuda", capability, 32), {"num_warps": launch.num_warps}).asm


if __name__ == "__main__":
    config.compile_threads = 1
    found = []
    for capability in map(int, sys.argv[1:]):
        pretend_card(capability)
        for function, vectors in ((_moments, 0), (_logit_grad, 2)):
            for name, source in triton_sources(function, vectors):
                code = machine_code(name, source, capability)
                found.append(
                    {
                        "function": function.__name__,
                        "target": re.search(r"\.target (sm_\d+)", code["ptx"])[1],
                        "cubin_bytes": len(code["cubin"]),
                        "vector_loads": bool(re.search(r"ld\.global\S*\.v[24]", code["ptx"])),
                    }
                )
    print(json.dumps(found))
