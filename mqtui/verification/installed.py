"""Verdicts from the runtimes that are installed in a user's own interpreter."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
from packaging.version import InvalidVersion, Version

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.containers.compressed_tensors.inventory import Inventory
from mqtui.errors import InputError, MqtuiError, Problem, worst_first
from mqtui.plan.plan import Plan, resolve
from mqtui.preset.files import build_preset
from mqtui.preset.model import expand
from mqtui.runtimes.loader_probe import Answer, Headers, LoaderProbe
from mqtui.runtimes.runtime import Basis, Finding
from mqtui.runtimes.serving.kernels import SPECULATIVE_FLAGS, KernelChoice, kernel_choice
from mqtui.runtimes.verdicts import Verdict, summarize
from mqtui.runtimes.vllm import EVIDENCE
from mqtui.text import size_text
from mqtui.verification.checks import Verification

USUAL_GPUS = (8.0, 9.0, 10.0)
COMPUTING_GPUS = (8.0, 9.0)
"""The probe has no stand-ins for Blackwell's kernels of 4-bit activations."""

_PROBE_BYTES, _DECODING_BYTES_PER_WEIGHT = 1.5e9, 12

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


def _require_safetensors(checkpoint: Checkpoint) -> None:
    if checkpoint.gguf:
        cause = f"{checkpoint.name} is a GGUF file, which is for llama.cpp and not for vLLM or transformers."
        raise InputError(cause, "Verify it without asking them.", code="no-runtime", options=("python",))


def require_computable(checkpoint: Checkpoint) -> None:
    """vLLM holds all the weights as stored, and decodes one layer, or one layer's experts, at a time."""
    _require_safetensors(checkpoint)
    remedy = "Verify it without computing."
    if checkpoint.adapter:
        cause = f"vLLM would compute {checkpoint.name} without its adapter."
        raise InputError(cause, remedy, code="cannot-compute", options=("compute",))
    sets = (own for own in checkpoint.module_sets if own[0].scheme)
    largest = max((2 * own[0].weight_count * len(own) for own in sets), default=0)
    needed_bytes = int(_PROBE_BYTES + checkpoint.size_bytes + _DECODING_BYTES_PER_WEIGHT * largest)
    if needed_bytes > (free_bytes := psutil.virtual_memory().available):
        cause = (
            f"Computing takes about {size_text(needed_bytes)} of memory, and {size_text(free_bytes)} is free."
        )
        raise InputError(cause, remedy, code="cannot-compute", options=("compute",))


def ask_installed(
    checkpoint: Checkpoint,
    verification: Verification,
    python: Path,
    gpus: Sequence[float] = USUAL_GPUS,
    announce: Callable[[str, float | None], None] = lambda runtime, gpu: None,
    expected: Callable[[], Path] | None = None,
) -> Verification:
    """Replace the verdicts of the runtimes that are installed there.

    Given a way to get the `expected` logits, vLLM also computes wherever it loads.
    The first of them decides whether the verification passes: vLLM brings transformers along, wanted or not.
    """
    _require_safetensors(checkpoint)
    inventory = Inventory.stored(checkpoint)
    asked: dict[str, Verdict] = {}
    doubts: set[Problem] = set()
    for runtime, own_gpus in (("vllm", gpus), ("transformers", (None,))):
        answers: dict[float | None, Answer] = {}
        drafts: dict[float | None, Answer] = {}
        version = None
        for gpu in own_gpus:
            announce(runtime, gpu)
            with LoaderProbe(python, runtime, gpu or 0) as probe:
                if not (version := probe.version):
                    break
                kernels = kernel_choice(inventory, gpu)
                answers[gpu] = _answer(probe, checkpoint, kernels)
                if gpu and inventory.mtp.modules:
                    drafts[gpu] = _draft_answer(probe, checkpoint, gpu, answers[gpu])
                if expected and gpu and answers[gpu].status == "loads":
                    computed = _computed(probe, checkpoint, expected, kernels)
                    if computed.status == "unknown":
                        cause = f"vLLM loads it, but its logits could not be checked: {computed.reason}."
                        doubts.add(Problem("warning", cause, f"{_REMEDIES['unknown']}.", code="not-computed"))
                    else:
                        answers[gpu] = computed
        if version:
            known = verification.verdicts[runtime]
            verdict = _verdict(known, version, answers)
            draft = _verdict(known.draft or known, version, drafts) if drafts else known.draft
            asked[runtime] = replace(verdict, draft=draft if verdict.may_load else None)
    if not asked:
        remedy = "Give the python of an environment that has one."
        cause = f"{python} has neither vLLM nor transformers."
        raise InputError(cause, remedy, code="no-runtime", where=str(python))
    decisive = replace(next(iter(asked.values())), draft=None)
    problems = (*verification.problems, *doubts, *decisive.problems(required=True, is_named=False))
    return replace(verification, verdicts=verification.verdicts | asked, problems=worst_first(problems))


def _computed(
    probe: LoaderProbe, checkpoint: Checkpoint, expected: Callable[[], Path], kernels: KernelChoice
) -> Answer:
    """A failure counts only in the version and the families whose unquantized control computes right."""
    try:
        answer = probe.compute(checkpoint, expected(), kernels)
    except MqtuiError as error:
        return Answer("unknown", error=str(error))
    family = EVIDENCE.implemented(checkpoint.model_type)
    has_control = family and family.computed and probe.version == EVIDENCE.version()
    return answer if answer.status == "loads" or has_control else replace(answer, status="unknown")


def _draft_answer(probe: LoaderProbe, checkpoint: Checkpoint, gpu: float, of_model: Answer) -> Answer:
    """The draft loads after the model, and so fails wherever that does."""
    if of_model.status != "loads":
        return of_model
    kernels = kernel_choice(Inventory.stored(checkpoint), gpu, with_draft=True)
    return _answer(probe, checkpoint, kernels, KernelChoice({}, SPECULATIVE_FLAGS))


def _answer(
    probe: LoaderProbe, checkpoint: Checkpoint, kernels: KernelChoice, unquantized: KernelChoice | None = None
) -> Answer:
    """A gap in the probe's mocks can look like a refusal, so the model is then also tried unquantized."""
    answer = probe.ask(Headers.stored(checkpoint), kernels=kernels)
    if answer.status != "refuses" or answer.stage == "load" or answer.lacks_the_model:
        return answer
    firsts = (module_set[0] for module_set in checkpoint.module_sets)
    quantized = [module.name for module in firsts if module.kind == "embedding" and module.scheme]
    decode = {"select": ["*", *quantized], "format": "bf16"}
    decoded = planned_headers(resolve(checkpoint, build_preset({"group": [decode]})))
    control = probe.ask(decoded, kernels=unquantized)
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
    errors = [answer.logit_error for answer in answers.values() if answer.logit_error is not None]
    if not (findings or errors):  # without values, the probe cannot clear a fault that raises no error
        silent = (finding for finding in expected.findings if finding.status == "loads wrong")
        for finding in silent:
            doubt = finding._replace(status="unknown", reason=f"in {expected.version}, {finding.reason}")
            findings.append(finding if version == expected.version else doubt)
    is_computed = errors and all(
        own.logit_error is not None for own in answers.values() if own.status == "loads"
    )
    basis: Basis = "computed" if is_computed else "installed"
    verdict = summarize(expected.runtime, version, basis, findings, sorted(filter(None, answers)))
    native = verdict.capability and max(verdict.capability, expected.native_capability or 0)
    least = expected.min_version if verdict.may_load else None
    if least and verdict.status == "loads":
        with suppress(InvalidVersion):
            least = min(least, version, key=Version)
    return replace(
        verdict, native_capability=native, min_version=least, logit_error=max(errors, default=None)
    )
