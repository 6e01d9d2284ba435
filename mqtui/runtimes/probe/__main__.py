"""`python -m probe RUNTIME CAPABILITY`: prints its version, then answers each request, a JSON line each."""

import gc
import importlib
import importlib.metadata
import importlib.util
import json
import os
import re
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any
from unittest.mock import patch

_PROBE_LIMITATION = re.compile(
    r"is_cuda$|torch/cuda/|with CUDA|MagicMock|SimpleNamespace|failed to be inspected|no mock|throughput|"
    r"Triton attention|trust_remote_code=True|Can't load \w+ (processor|extractor)"
)
"""Signs that a failure comes from the missing GPU, or from code that the probe will not run."""


def describe(error: Exception, runtime: str) -> dict[str, Any]:
    frames = traceback.extract_tb(error.__traceback__)
    # Name files from their package on: the folders above are the user's, and often called "vllm" too.
    for frame, (running, _) in zip(frames, traceback.walk_tb(error.__traceback__), strict=True):
        package = getattr(running.f_globals.get("__spec__"), "parent", "")
        frame.filename = Path(*package.split("."), Path(frame.filename).name).as_posix()
    inside = [frame for frame in frames if frame.filename.startswith((f"{runtime}/", "humming/"))]
    last, place = frames[-1], (inside or frames)[-1]
    is_the_probes_fault = (
        isinstance(error, (ImportError, MemoryError))
        or not inside
        or (last.filename.startswith(("probe/", "triton/")) and last.filename != "probe/fake_tensors.py")
        or _PROBE_LIMITATION.search(f"{error} {last.filename} {last.line}")
    )
    return {
        "status": "unknown" if is_the_probes_fault else "refuses",
        "error": f"{type(error).__name__}: {error}",
        "where": f"{place.filename}:{place.lineno}",
    }


def serve(runtime: str, capability: float) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever the libraries print stays out of the replies
    if not importlib.util.find_spec(runtime):
        print(json.dumps({"version": None, "error": f"{runtime} is not installed"}), file=replies)
        return
    installed = importlib.metadata.distributions(name=runtime)
    version = next((distribution.version for distribution in installed), "of no known version")
    try:
        load = importlib.import_module(f".{runtime}_loader", __package__).start(capability)
    except Exception as error:
        traceback.print_exc()
        print(
            json.dumps({"version": version, "error": f"the probe cannot drive it ({error!r})"}), file=replies
        )
        return
    print(json.dumps({"version": version}), file=replies)
    for line in sys.stdin:
        request = json.loads(line)
        report: dict[str, Any] = {}
        with tempfile.TemporaryDirectory(dir=".") as folder, patch.dict(os.environ, request["environment"]):
            Path(folder, "config.json").write_text(json.dumps(request["config"]))
            try:
                load(Path(folder).absolute(), request, report)
            except Exception as error:
                traceback.print_exc()
                report.update(describe(error, runtime))
        print(json.dumps(report), file=replies)
        gc.collect()
        gc.freeze()  # vLLM collects twice a load, which is slow with all its modules in view


if __name__ == "__main__":
    serve(sys.argv[1], float(sys.argv[2]))
