"""Keeps one SGLang server running on this node.

The supervisor writes the server's address and key to a file that only its owner can read, once the server answers. The
driver, on whatever node, reads that file, and makes another to have the server replaced. A dead server is not replaced
until then: on a shared GPU there is no room for its cache while the learner works.
"""

import json
import os
import secrets
import socket
import subprocess
import tempfile
import threading
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import IO

from megatron_polygrpo.base.errors import RunError
from megatron_polygrpo.base.files import is_listed, write_json, write_text
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.base.seeds import derive_seed
from megatron_polygrpo.config.resolve import concurrency, gpu_bytes, sglang_python
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.distributed.environment import server_environment
from megatron_polygrpo.distributed.processes import Child
from megatron_polygrpo.models.architecture import prompt_limit
from megatron_polygrpo.models.locate import Model
from megatron_polygrpo.models.rope import yarn_magnitude
from megatron_polygrpo.planning.memory import kv_bytes_per_token, sampler_memory
from megatron_polygrpo.rollout.server_client import Address
from megatron_polygrpo.rollout.sglang_install import inspect_sglang

# A second attempt gets new ports, in case another job took one between our look and the server's bind.
ATTEMPTS = 2
# SGLang refuses an input that comes this near the end of its context, as a response that is continued may.
SPARE_CONTEXT = 6


def read_address(run: RunFolder, replica: int) -> Address | None:
    path = run.sampler_address(replica)
    try:
        record = json.loads(path.read_text()) if is_listed(path) else None
    except FileNotFoundError:
        return None
    if record and "error" in record:
        raise RunError(record["error"])
    return record and Address(record["url"], record["key"], record["key"])


def server_arguments(config: Config, model: Model, first_gpu: int, gpu_bytes: int) -> list[str]:
    rollout, on_gpu = config.rollout, config.run.device == "cuda"
    longest = max(rollout.max_new_tokens, config.eval.max_new_tokens if config.eval.every else 0)
    context = min(prompt_limit(config, model.arch) + longest + 2, model.arch.max_positions) + SPARE_CONTEXT
    at_once = concurrency(config)
    options = {
        "model-path": model.config_folder,
        "load-format": "dummy",  # the learner publishes the weights, so the server need not read any
        "dtype": config.train.dtype,
        "tp-size": rollout.tp,
        "context-length": context,
        "max-running-requests": at_once,
        "grammar-backend": "none",
        "log-level-http": "warning",
    }
    flags = ["skip-tokenizer-init", "skip-server-warmup"]
    if on_gpu:
        # SGLang's fraction is of what is free as it starts, which for a replacement excludes the learner's share.
        # So the plan sizes the cache, and the fraction is only a bound.
        planned = sampler_memory(config, model.arch, gpu_bytes).kv_cache // kv_bytes_per_token(config, model.arch)
        options |= {"max-total-tokens": max(context, min(planned, at_once * context))}
        options |= {"mem-fraction-static": max(0.95, rollout.memory_fraction or 0), "base-gpu-id": first_gpu}
        # By default it keeps room for 70% of the longest response allowed, and most of a step waits in its queue.
        options |= {"schedule-conservativeness": 0.3}
        flags += ["disable-prefill-cuda-graph"]  # they take some 8 GiB that no share of the memory counts
        flags += ["enable-memory-saver"] if rollout.placement == "shared" else []
    else:
        options |= {"device": "cpu", "attention-backend": "torch_native", "sampling-backend": "pytorch"}
        options |= {"max-total-tokens": max(2 * context, min(at_once * context, 32768))}
        options |= {"mem-fraction-static": rollout.memory_fraction or 0.5}
        flags += ["disable-overlap-schedule", "sleep-on-idle"]
    if model.arch.has_windows:  # else it would share out the planned cache between two pools, by a guess
        flags += ["disable-hybrid-swa-memory"]
    if (rope := model.arch.attention[0].rope).kind == "yarn":
        # SGLang has other keys for YaRN's magnitude than Transformers, which is the reference.
        magnitude = {"attn_factor": rope.magnitude / yarn_magnitude(rope.scaling[0]), "mscale": None}
        options["json-model-override-args"] = json.dumps({"rope_parameters": rope.hf_parameters | magnitude})
    if config.method.script_constrained:  # a mask depends on the token before, which overlap has not yet handed back
        flags += ["enable-custom-logit-processor", *["disable-overlap-schedule"] * on_gpu]
    return [*(f"--{name}={value}" for name, value in options.items()), *(f"--{flag}" for flag in flags)]


class ServerSupervisor:
    """Starts a server in the background, and another when it is ordered to."""

    def __init__(self, config: Config, model: Model, replica: int, first_gpu: int, host: str) -> None:
        self.config = config
        self.arch = model.arch
        self.replica = replica
        self.host = host
        self.python = sglang_python(config.rollout)
        self.arguments = server_arguments(config, model, first_gpu, gpu_bytes(config.run.device))
        self.run = RunFolder(config.run.dir)
        self.file, self.log = self.run.sampler_address(replica), self.run.sampler_log(replica)
        self.order = self.run.sampler_order(replica)
        self.closing = threading.Event()
        self.thread = threading.Thread(target=self._supervise, name=f"sampler-{replica}", daemon=True)
        self.thread.start()

    def close(self) -> None:
        self.closing.set()
        self.thread.join()

    def _supervise(self) -> None:
        starts = failures = 0
        while not self.closing.is_set() and failures < ATTEMPTS:
            starts += 1
            try:
                with tempfile.TemporaryDirectory(prefix="polygrpo-", ignore_cleanup_errors=True) as private:
                    failures = 0 if self._serve(starts, private) else failures + 1
                reason = "".join(self.log.read_text(errors="replace").splitlines(keepends=True)[-5:])
            except OSError as error:
                failures, reason = ATTEMPTS, str(error)
        if not self.closing.is_set():
            message = f"Sampler {self.replica} could not start. Its log is {self.log}:\n{reason}"
            write_text(self.file, json.dumps({"error": message}))

    def _serve(self, start: int, private: str) -> bool:
        """Runs a server until its replacement is ordered. Returns whether it ever answered."""
        key = secrets.token_hex(32)
        with socket.create_server((self.host, 0)) as first, socket.create_server((self.host, 0)) as second:
            port, spare = first.getsockname()[1], second.getsockname()[1]
        resumed = [path.name for path in self.run.checkpoints()[-1:]]
        seed = derive_seed("server", self.config.run.seed, self.replica, start, *resumed) % 2**31
        command = [self.python, "-P", str(Path(__file__).with_name("sglang_main.py"))]
        command += self.arguments
        if self.arch.has_vision_tower:  # a server needs only the config, and is to build only the text model
            write_json(Path(private) / "config.json", self.arch.config)
            command += [f"--model-path={private}"]
        command += [f"--random-seed={seed}", *self.config.rollout.server_args]
        command += [f"--host={self.host}", f"--port={port}", f"--nccl-port={spare}"]
        server = Child(command, self._environment(key, private), subprocess.PIPE)
        copier = threading.Thread(target=self._copy_log, args=(server.process.stdout, key), daemon=True)
        copier.start()
        try:
            while not _answers(self.host, port, key):
                if server.process.poll() is not None or self.closing.wait(0.3):
                    return False
            write_text(self.file, json.dumps({"url": f"http://{self.host}:{port}", "key": key}), mode=0o600)
            while not is_listed(self.order) and not self.closing.wait(0.3):
                if server.process.poll() is not None:
                    server.kill()  # its workers hold the GPU
            return True
        finally:
            self.file.unlink(missing_ok=True)
            self.order.unlink(missing_ok=True)
            server.kill()
            copier.join(5)

    def _environment(self, key: str, private: str) -> dict[str, str]:
        inherited = server_environment(os.environ)
        if self.config.run.device == "cuda" and (libraries := inspect_sglang(self.python).cuda_libraries):
            # The memory saver is preloaded, before torch has found its own libcudart.
            inherited["LD_LIBRARY_PATH"] = os.pathsep.join(
                filter(None, [inherited.get("LD_LIBRARY_PATH"), str(libraries)])
            )
        if self.config.run.device == "cpu" and (tp := self.config.rollout.tp) > 1:
            cores = ",".join(map(str, os.sched_getaffinity(0)))
            # Else it wants a NUMA node for each rank, and tries the NCCL that comes with torch.
            inherited.setdefault("SGLANG_CPU_OMP_THREADS_BIND", "|".join([cores] * tp))
            inherited["SGLANG_NCCL_SO_PATH"] = os.devnull
        if self.config.method.script_constrained:
            inherited["POLYGRPO_MASKS"] = str(self.run.masks.absolute())
        family, windows = self.arch.family, [attention.window for attention in self.arch.attention]
        model = [family.sglang_module or self.arch.model_type, family.hf_class, windows]
        tools = Path(self.python).parent  # SGLang compiles kernels with its ninja
        return inherited | {
            "PATH": f"{tools}{os.pathsep}{os.environ.get('PATH', '')}",
            "POLYGRPO_SERVER_KEY": key,
            "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",  # by SPARE_CONTEXT, which is never used
            "POLYGRPO_MODEL": json.dumps(model),  # SGLang then imports this one model, and not its hundreds
            "SGLANG_USE_CPU_ENGINE": "1" if self.config.run.device == "cpu" else "0",
            "SGLANG_HOST_IP": self.host,  # else it finds its address by connecting to a public one
            # By default its ranks meet in a store that listens on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{private}/store",
            # /health needs no key, and a sleeping server cannot generate.
            "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
            # A replacement's GPUs hold unequal shares of the learner.
            "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",
            "TMPDIR": private,  # its Unix sockets carry pickles
        }

    def _copy_log(self, output: IO[bytes], key: str) -> None:
        """Without the key, in case SGLang prints its arguments."""
        with output, self.log.open("ab", buffering=0) as log:
            for line in output:
                log.write(line.replace(key.encode(), b"<key>"))


def _answers(host: str, port: int, key: str) -> bool:
    connection = HTTPConnection(host, port, timeout=2)
    try:
        connection.request("GET", "/model_info", headers={"Authorization": f"Bearer {key}"})
        return connection.getresponse().status == 200
    except OSError, HTTPException:
        return False
    finally:
        connection.close()
