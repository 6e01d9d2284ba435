"""Ask a runtime, in the interpreter that it is installed in, whether it loads and computes a checkpoint."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import textwrap
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.headers import TensorInfo
from mqtui.checkpoint.module import Module
from mqtui.errors import InputError
from mqtui.formats.compressed_tensors import SHAPE_PARAMETER
from mqtui.runtimes.runtime import Status
from mqtui.runtimes.serving.kernels import KernelChoice
from mqtui.text import names_text

_NO_SUCH_MODEL = re.compile(
    r"not supported for now|was supported in vLLM until|does not dispatch through|position_ids not found"
)
ENVIRONMENT = {
    "CT_ENFORCE_EAGER": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "HF_DEACTIVATE_ASYNC_LOAD": "1",  # other threads would not see the probe's fake tensors
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "TRITON_INTERPRET": "1",
    "VLLM_DISABLE_SHARED_EXPERTS_STREAM": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FUSED_MOE_GROUPED_TOPK": "0",  # vLLM has this in PyTorch too
}


@dataclass(frozen=True)
class Headers:
    """The config and the tensor headers of a checkpoint, which may be stored or only planned."""

    config: dict[str, Any]
    tensors: Mapping[str, TensorInfo]
    modules: Iterable[Module]

    @classmethod
    def stored(cls, checkpoint: Checkpoint) -> "Headers":
        return cls(checkpoint.config, checkpoint.tensors, checkpoint.modules.values())

    def json(self) -> dict[str, Any]:
        shapes = {f"{module.name}.{SHAPE_PARAMETER}": module.shape for module in self.modules}
        return {
            "config": self.config,
            "tensors": {name: (tensor.dtype, tensor.shape) for name, tensor in self.tensors.items()},
            "values": {name: shape for name, shape in shapes.items() if name in self.tensors},
        }


@dataclass(frozen=True)
class Answer:
    """What the runtime's loader did with a checkpoint."""

    status: Status
    """It is "unknown" if the probe failed, and not the runtime."""
    stage: str = "start"
    """The last stage that it reached: start, config, build, load, process, compute or done."""
    error: str | None = None
    where: str | None = None
    """The runtime's file and line that raised the error."""
    never_loaded: list[str] = field(default_factory=list)
    """The runtime's parameters that stayed empty, in whole or in part."""
    unread: list[str] = field(default_factory=list)
    """The checkpoint's tensors that were skipped, or copied between integers and floats."""
    layers: dict[str, list[str]] = field(default_factory=dict)
    """The runtime's layers, each with the checkpoint's tensors that went into it."""
    weight_bytes: int | None = None
    """The weights of the rank that holds the most."""
    kv_bytes: int | None = None
    """The KV cache that each rank needs for one sequence of the requested context length."""
    logit_error: float | None = None
    """The median over tokens of the logits' relative error, if it computed."""

    @property
    def lacks_the_model(self) -> bool:
        """Whether the failure is about the architecture, whatever the config and the weights."""
        return bool(_NO_SUCH_MODEL.search(self.error or ""))

    @property
    def reason(self) -> str:
        if self.error:
            error = textwrap.shorten(self.error, 300, placeholder=" …").rstrip(".")
            return f"{error} (at {self.where})" if self.where else error
        faults = [f"it leaves {names_text(self.never_loaded, 3)} empty"] if self.never_loaded else []
        faults += [f"it does not read {names_text(self.unread, 3)}"] if self.unread else []
        return ", and ".join(faults)


class LoaderProbe:
    """A process that runs one runtime's loader on a mocked GPU. It takes seconds to start, so reuse it."""

    def __init__(self, python: str | Path, runtime: str = "vllm", capability: float = 9.0) -> None:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mqtui-probe-")))
            shutil.copytree(Path(__file__).with_name("probe"), folder / "probe")
            self._log = folder / "log"
            try:
                self._process = subprocess.Popen(
                    [Path(python).absolute(), "-m", "probe", runtime, str(capability)],
                    cwd=folder,
                    env=os.environ | ENVIRONMENT,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=stack.enter_context(self._log.open("wb")),
                )
            except OSError as error:
                cause = f"{python} cannot be run: {error.strerror}."
                raise InputError(cause, "Give a Python interpreter.", code="not-python") from None
            stack.callback(self._process.communicate)
            stack.callback(self._process.kill)
            greeting = self._reply()
            if "version" not in greeting:
                cause = f"{python} did not run the probe: {greeting['error']}."
                raise InputError(cause, "Give an interpreter of Python 3.10 or later.", code="not-python")
            self._resources = stack.pop_all()
        self.version: str | None = greeting["version"]
        """None if the runtime is not installed there."""
        self._failure: str | None = greeting.get("error")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def ask(
        self,
        headers: Headers,
        *,
        ranks: int = 1,
        context: int | None = None,
        kv_cache: str = "auto",
        kernels: KernelChoice | None = None,
    ) -> Answer:
        """`ranks` is the tensor-parallel size. With a `context`, the answer has the size of the KV cache."""
        settings = {"ranks": ranks, "context": context, "kv_cache": kv_cache}
        return self._request(headers.json() | settings, kernels)

    def compute(self, checkpoint: Checkpoint, expected: Path, kernels: KernelChoice | None = None) -> Answer:
        """Run vLLM on the real weights. `expected` is a safetensors file: rows of `tokens`, and `logits`."""
        shards = [str(checkpoint.source.fetch(shard).absolute()) for shard in checkpoint.shards]
        request = {"config": checkpoint.config, "shards": shards, "expected": str(expected.absolute())}
        return self._request(request, kernels)

    def _request(self, request: dict[str, Any], kernels: KernelChoice | None) -> Answer:
        if self._failure:
            return Answer("unknown", error=self._failure)
        request |= {
            "environment": kernels.environment if kernels else {},
            "flags": kernels.flags if kernels else (),
        }
        assert self._process.stdin
        with suppress(BrokenPipeError):  # the reply says that the probe has ended
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
        return Answer(**self._reply())

    def _reply(self) -> dict[str, Any]:
        assert self._process.stdout
        for line in self._process.stdout:
            if line.startswith(b'{"'):  # a wrapper or a sitecustomize may print before the probe starts
                return dict(json.loads(line))
        last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        return {
            "status": "unknown",
            "error": f"it ended with code {self._process.wait()} {last_line}".strip(),
        }
