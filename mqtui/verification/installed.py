"""Verdicts from the runtimes that are installed in a user's own interpreter."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.errors import InputError, worst_first
from mqtui.plan.plan import Plan, resolve
from mqtui.preset.files import build_preset
from mqtui.preset.model import expand
from mqtui.runtimes.loader_probe import Answer, Headers, LoaderProbe
from mqtui.runtimes.runtime import Finding
from mqtui.runtimes.verdicts import Verdict, summarize
from mqtui.verification.checks import Verification

USUAL_GPUS = (8.0, 9.0, 10.0)

_REMEDIES = {
    "unknown": "Try it in the runtime itself",
    "refuses": "Quantize those modules in another scheme, or use another version",
    "loads wrong": "Quantize those modules in another scheme, or use another version",
}


def planned_headers(plan: Plan) -> Headers:
    return Headers(plan.config, plan.tensors, [module for entry in plan.entries for module in entry.modules])


def find_python(typed: str) -> Path:
    """An interpreter, given as a path, a command or its environment's folder."""
    path = expand(typed)
    found = shutil.which(path / "bin" / "python" if path.is_dir() else path) or shutil.which(typed)
    if not found:
        remedy = "Give the python of the environment that has vLLM or transformers."
        raise InputError(f"{typed!r} is not a program.", remedy, code="not-python", where=typed)
    return Path(found)


def ask_installed(
    checkpoint: Checkpoint,
    verification: Verification,
    python: Path,
    gpus: Sequence[float] = USUAL_GPUS,
    announce: Callable[[str, float | None], None] = lambda runtime, gpu: None,
) -> Verification:
    """Replace the verdicts of the runtimes that are installed there.

    The first of them decides whether the verification passes: vLLM brings transformers along, wanted or not.
    """
    asked: dict[str, Verdict] = {}
    for runtime, own_gpus in (("vllm", gpus), ("transformers", (None,))):
        answers: dict[float | None, Answer] = {}
        version = None
        for gpu in own_gpus:
            announce(runtime, gpu)
            with LoaderProbe(python, runtime, gpu or 0) as probe:
                if not (version := probe.version):
                    break
                answers[gpu] = _answer(probe, checkpoint)
        if version:
            asked[runtime] = _verdict(verification.verdicts[runtime], version, answers)
    if not asked:
        remedy = "Give the python of an environment that has one."
        cause = f"{python} has neither vLLM nor transformers."
        raise InputError(cause, remedy, code="no-runtime", where=str(python))
    decisive = next(iter(asked.values()))
    problems = (*verification.problems, *decisive.problems(required=True, is_named=False))
    return replace(verification, verdicts=verification.verdicts | asked, problems=worst_first(problems))


def _answer(probe: LoaderProbe, checkpoint: Checkpoint) -> Answer:
    """A gap in the probe's mocks can look like a refusal, so the model is then also tried unquantized."""
    answer = probe.ask(Headers.stored(checkpoint))
    if answer.status != "refuses" or answer.stage == "load" or answer.lacks_the_model:
        return answer
    firsts = (module_set[0] for module_set in checkpoint.module_sets)
    quantized = [module.name for module in firsts if module.kind == "embedding" and module.scheme]
    decode = {"select": ["*", *quantized], "format": "bf16"}
    control = probe.ask(planned_headers(resolve(checkpoint, build_preset({"group": [decode]}))))
    if control.status == "loads":
        return answer
    return replace(
        answer, status="unknown", error=f"it fails here even unquantized, and now with {answer.error}"
    )


def _verdict(expected: Verdict, version: str, answers: dict[float | None, Answer]) -> Verdict:
    failures: dict[Finding, list[float | None]] = defaultdict(list)
    for gpu, answer in answers.items():
        if answer.status != "loads":
            failures[Finding(answer.status, answer.reason, _REMEDIES[answer.status])].append(gpu)
    findings = [
        finding if len(gpus) == len(answers) else finding._replace(gpus=tuple(filter(None, gpus)))
        for finding, gpus in failures.items()
    ]
    if not findings:  # the probe sees no values, so it cannot clear a fault that raises no error
        silent = (finding for finding in expected.findings if finding.status == "loads wrong")
        for finding in silent:
            doubt = finding._replace(status="unknown", reason=f"in {expected.version}, {finding.reason}")
            findings.append(finding if version == expected.version else doubt)
    verdict = summarize(expected.runtime, version, "installed", findings, sorted(filter(None, answers)))
    native = verdict.capability and max(verdict.capability, expected.native_capability or 0)
    return replace(verdict, native_capability=native, min_version=expected.min_version)
