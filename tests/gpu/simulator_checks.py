"""The rules that the simulated GPU enforces. test_simulator.py runs these in a process that has two of them."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

MIB = 1 << 20
IS_HOPPER = torch.cuda.get_device_capability() >= (9, 0)
LENGTHS = [5, 1, 26]


def mebibyte():
    return torch.ones(MIB, dtype=torch.uint8, device="cuda")


def random(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True)


def offsets(dtype=torch.int32):
    return torch.tensor([0, *LENGTHS], device="cuda").cumsum(0).to(dtype)


def assert_close(ours, theirs, tolerance=0.02):
    assert (ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm()


def assert_same_function(ours, theirs, inputs):
    upstream = torch.randn_like(theirs)
    assert_close(ours, theirs)
    for pair in zip(*(torch.autograd.grad(output, inputs, upstream) for output in (ours, theirs)), strict=True):
        assert pair[0].is_cuda
        assert_close(*pair)


def test_devices_do_not_mix():
    first, second, host = torch.ones(3, device="cuda"), torch.ones(3, device="cuda:1"), torch.ones(3)
    for mistake in (lambda: first + host, lambda: first * second, lambda: torch.cat([host, first])):
        with pytest.raises(RuntimeError, match="same device"):
            mistake()
    with pytest.raises(RuntimeError, match="indices"):
        host[first.long()]
    with pytest.raises(TypeError, match="numpy"):
        first.numpy()
    with pytest.raises(RuntimeError, match="ordinal"):
        host.to("cuda:2")
    assert (first[host.long()] * torch.tensor(2.0) + second.to(first)).cpu().tolist() == [3, 3, 3]


def test_each_thread_has_its_own_current_device():
    with torch.cuda.device(1), ThreadPoolExecutor(1) as pool:
        assert (mebibyte().device.index, pool.submit(mebibyte).result().device.index) == (1, 0)


def test_gradients_are_where_their_weights_are():
    for device in ("cpu", "cuda:1"):
        layer = torch.nn.Linear(2, 2).to(device)
        layer(torch.ones(2, device=device)).sum().backward()
        assert layer.weight.grad.device == torch.device(device)


def test_bytes_are_counted():
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    start, free = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[0]
    kept = (mebibyte() + 1)[:10]
    assert torch.cuda.memory_allocated() - start == MIB and torch.cuda.max_memory_allocated() - start == 2 * MIB
    kept.untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated() == start and torch.cuda.mem_get_info()[0] == free - 2 * MIB
    with pytest.raises(RuntimeError, match="freed"):
        kept.sum()
    kept.untyped_storage().resize_(3 * MIB)
    assert torch.cuda.memory_allocated() - start == 3 * MIB
    kept = kept.cpu()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_allocated() == torch.cuda.memory_reserved() == start


def test_a_non_blocking_copy_is_not_there_until_the_host_waits():
    pinned = torch.empty(MIB, dtype=torch.uint8, pin_memory=True)
    pinned.copy_(mebibyte(), non_blocking=True)
    with pytest.raises(RuntimeError, match="without synchronising"):
        pinned.sum()
    torch.cuda.synchronize()
    assert pinned.is_pinned() and pinned.sum() == MIB


def test_host_memory_can_be_registered_once():
    runtime, host = torch.cuda.cudart(), torch.empty(MIB)
    torch.cuda.check_error(runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0))
    assert host[5:].is_pinned() and int(runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0)) != 0
    assert int(runtime.cudaHostUnregister(host.data_ptr())) == 0 and not host.is_pinned()


@pytest.mark.skipif(not IS_HOPPER, reason="it is slow, and the same on every card")
def test_an_exported_block_stays_until_it_is_opened_released_and_collected():
    start = torch.cuda.memory_allocated()
    handle = bytes(ForkingPickler.dumps(mebibyte()[1:]))
    torch.cuda.ipc_collect()
    assert torch.cuda.memory_allocated() - start == MIB
    consumer = "import pickle, sys; t = pickle.load(sys.stdin.buffer); print(t.device, int(t.sum())); del t"
    output = subprocess.run([sys.executable, "-c", consumer], input=handle, stdout=subprocess.PIPE, check=True).stdout
    assert output.decode().split() == ["cuda:0", str(MIB - 1)] and torch.cuda.memory_allocated() - start == MIB
    torch.cuda.ipc_collect()
    assert torch.cuda.memory_allocated() == start


def test_nccl_refuses_host_and_strided_tensors():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.all_reduce(torch.ones(2), group=dist.new_group(backend="gloo"))
        with pytest.raises(RuntimeError, match="device type cpu"):
            dist.all_reduce(torch.ones(2), group=dist.new_group())
        for collective in (dist.all_gather_into_tensor, dist.reduce_scatter_tensor, dist.all_to_all_single):
            with pytest.raises(RuntimeError, match="device type cpu"):
                collective(torch.ones(2), torch.ones(2))
        with pytest.raises(NotImplementedError, match="does not know"):
            dist.group.WORLD.allgather_coalesced([[mebibyte()]], [mebibyte()])
        with pytest.raises(ValueError, match="contiguous"):
            dist.broadcast(mebibyte()[::2], 0)
        with pytest.raises(RuntimeError, match="device type cpu"):
            dist.ProcessGroupNCCL(dist.HashStore(), 0, 1, dist.ProcessGroupNCCL.Options()).broadcast(torch.ones(2), 0)
    finally:
        dist.destroy_process_group()


def causal_attention(*inputs):
    sequences = zip(*(tensor.float().transpose(0, 1).split(LENGTHS, 1) for tensor in inputs), strict=True)
    outputs = [F.scaled_dot_product_attention(*sequence, is_causal=True, enable_gqa=True) for sequence in sequences]
    return torch.cat(outputs, 1).transpose(0, 1).bfloat16()


def flash_attention(inputs, ends, longest=26):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # on an H100, torch would choose cuDNN's
        return varlen_attn(*inputs, ends, ends, longest, longest, window_size=(-1, 0), enable_gqa=True)


def test_flash_attention_is_right_and_keeps_its_preconditions():
    inputs = [random(32, heads, 16) for heads in (6, 2, 2)]
    assert_same_function(flash_attention(inputs, offsets()), causal_attention(*inputs), inputs)
    mistakes = {
        "on cpu": ([tensor.cpu() for tensor in inputs], offsets().cpu()),
        "BF16": ([tensor.float() for tensor in inputs], offsets()),
        "multiple of 8": ([tensor[..., :12] for tensor in inputs], offsets()),
        "int32": (inputs, offsets(torch.int64)),
        "maximum": (inputs, offsets(), 25),
    }
    for message, arguments in mistakes.items():
        with pytest.raises(RuntimeError, match=message):
            flash_attention(*arguments)


def test_packed_fused_attention_needs_hopper(monkeypatch):
    import transformer_engine.pytorch as te

    monkeypatch.setenv("NVTE_UNFUSED_ATTN", "0")
    layer = te.DotProductAttention(6, 16, num_gqa_groups=2, qkv_format="thd", attn_mask_type="padding_causal")
    inputs = [random(32, heads, 16) for heads in (6, 2, 2)]
    packing = {"cu_seqlens_q": offsets(), "cu_seqlens_kv": offsets(), "max_seqlen_q": 26, "max_seqlen_kv": 26}
    if IS_HOPPER:
        assert_same_function(layer(*inputs, **packing), causal_attention(*inputs).flatten(1), inputs)
    else:
        with pytest.raises(ValueError, match="attention backend"):
            layer(*inputs, **packing)


def test_a_norm_for_each_head():
    import transformer_engine.pytorch as te

    norm, queries = te.RMSNorm(16, params_dtype=torch.bfloat16), random(32, 6, 48)
    torch.nn.init.normal_(norm.weight, 1, 0.3)
    expected = F.rms_norm(queries[..., :16].float(), [16], norm.weight.float(), norm.eps).bfloat16()
    assert_same_function(norm(queries[..., :16]), expected, [queries, norm.weight])


@pytest.mark.parametrize("recipe", [None, "Float8CurrentScaling", "Float8BlockScaling"])
def test_a_frozen_layer_gives_its_norm_and_fp8_needs_hopper_and_alignment(recipe):
    import transformer_engine.pytorch as te
    from transformer_engine.common import recipe as recipes

    options = {"normalization": "RMSNorm", "return_layernorm_output": True, "params_dtype": torch.bfloat16}
    layer, inputs = te.LayerNormLinear(256, 144, **options).requires_grad_(False), random(48, 256)

    def run(rows):
        with te.autocast(enabled=bool(recipe), recipe=recipe and getattr(recipes, recipe)()):
            return torch.cat(layer(rows), 1)

    if recipe and not IS_HOPPER:
        with pytest.raises((AssertionError, RuntimeError), match="compute capability"):
            run(inputs)
        return
    normed = F.rms_norm(inputs.float(), [256], eps=layer.eps).bfloat16()
    assert_same_function(run(inputs), torch.cat([F.linear(normed, layer.weight), normed], 1), [inputs])
    if recipe == "Float8BlockScaling":
        with pytest.raises(RuntimeError, match="multiple of 8"):
            run(inputs[:47])
    if recipe:
        with pytest.raises(RuntimeError, match="multiple of 16"):  # the weight's gradient sums over the rows
            layer.requires_grad_(True)
            run(inputs[:40]).sum().backward()
