"""Whether each runtime would load a checkpoint, and on which GPUs."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.containers.compressed_tensors.inventory import Inventory
from mqtui.errors import Problem, Severity, errors_in
from mqtui.formats.format import COMPRESSED_TENSORS
from mqtui.formats.schemes import Scheme
from mqtui.preset.model import Serve
from mqtui.runtimes import common
from mqtui.runtimes.gpus import GENERATIONS, gpu_name, native_capability
from mqtui.runtimes.llama_cpp import LLAMA_CPP
from mqtui.runtimes.runtime import Basis, Finding, Runtime, Status, finding_for
from mqtui.runtimes.serving.assessment import assess
from mqtui.runtimes.serving.figures import Serving
from mqtui.runtimes.sglang import SGLANG
from mqtui.runtimes.tensorrt_llm import TENSORRT_LLM
from mqtui.runtimes.transformers import TRANSFORMERS
from mqtui.runtimes.vllm import VLLM

RUNTIMES = (TRANSFORMERS, VLLM, SGLANG, TENSORRT_LLM, LLAMA_CPP)

_WORST_FIRST: tuple[Status, ...] = ("refuses", "loads wrong", "unknown", "loads")
_BASIS_TEXTS = {
    "computed": "computed",
    "tried": "tested",
    "read": "from source",
    "installed": "your installation",
}
_DRAFT_TEXTS = {"unknown": "is untested", "refuses": "does not work", "loads wrong": "does not work"}


@dataclass(frozen=True)
class Verdict:
    runtime: str
    version: str
    basis: Basis
    findings: tuple[Finding, ...]
    """They are sorted worst first, and omit those that apply only to GPUs older than `capability`."""
    gpus: dict[float, Status] = field(default_factory=dict)
    """The status on each compute capability, if the runtime needs a GPU."""
    capability: float | None = None
    """The lowest compute capability on which it loads, if that is known."""
    native_capability: float | None = None
    """The lowest compute capability on which quantized activations also make it faster."""
    min_version: str | None = None
    """The oldest release known to read these formats, unless it fails to load."""
    logit_error: float | None = None
    """The relative error of the logits, if the user's installation computed them for this very model."""
    draft: "Verdict | None" = None
    """That of the draft model, if there is an MTP head or the config declares one, and the model may load."""

    @property
    def status(self) -> Status:
        return _worst(self.findings)

    @property
    def may_load(self) -> bool:
        return self.status in ("loads", "unknown")

    @property
    def word(self) -> str:
        return _word(self.status)

    @property
    def basis_text(self) -> str:
        return "" if self.status == "unknown" else _BASIS_TEXTS[self.basis]

    @property
    def text(self) -> str:
        """The verdict as people read it, such as "loads (from source)"."""
        return f"{self.word} ({self.basis_text})" if self.basis_text else self.word

    @property
    def mark(self) -> str:
        """The verdict in one character. It is a tick only if something ran."""
        loads = "~" if self.basis == "read" else "✓"
        return {"loads": loads, "unknown": "?"}.get(self.status, "✗")

    @property
    def tone(self) -> Literal["success", "warning", "error"]:
        return "success" if self.mark == "✓" else "warning" if self.may_load else "error"

    @property
    def least_gpu(self) -> str | None:
        return gpu_name(self.capability) if self.capability else None

    @property
    def native_gpu(self) -> str | None:
        return gpu_name(self.native_capability) if self.native_capability else None

    def without_a_file(self) -> "Verdict":
        """For a plan that its container refuses, which leaves nothing that could load."""
        unwritten = Finding("unknown", "the plan cannot be written", "Correct its errors", is_reported=True)
        return replace(self, findings=self.findings or (unwritten,))

    def problems(self, required: bool, is_named: bool = True) -> Iterator[Problem]:
        """Findings are errors or warnings if the runtime is required, and otherwise only notes."""
        for finding in self.findings:
            if finding.is_reported:
                continue
            severity: Severity = "warning" if finding.status == "unknown" else "error"
            can_opt_out = required and is_named and severity == "error"
            way_out = f", or take {self.runtime} out of runtimes" if can_opt_out else ""
            yield Problem(
                severity if required else "note",
                f"{self.runtime} {_word(finding.status)}: {finding.reason}.",
                f"{finding.remedy}{way_out}.",
                code=f"runtime-{finding.status.replace(' ', '-')}",
                module=finding.module,
            )
        # The model serves without its draft, so only a fault of the quantization is worth a warning.
        for finding in self.draft.findings if self.draft else ():
            if finding not in self.findings:
                yield Problem(
                    "warning" if required and finding.module and finding.status != "unknown" else "note",
                    f"Speculative decoding with the MTP head {_DRAFT_TEXTS[finding.status]} "
                    f"in {self.runtime}: {finding.reason}.",
                    f"{finding.remedy}.",
                    code=f"draft-{finding.status.replace(' ', '-')}",
                    module=finding.module,
                )


def judge(
    inventory: Inventory, serving: Serving | None = None, named: Collection[str] = ()
) -> dict[str, Verdict]:
    """Give a verdict to each runtime that reads the container, and to the `named` ones.

    With `serving`, servers are judged for its GPU and number of ranks.
    """
    if serving and serving.target.gpus > 1:
        inventory = replace(inventory, ranks=serving.target.gpus)
    readers = [runtime for runtime in RUNTIMES if runtime.container == inventory.container]
    return {
        runtime.name: _verdict(runtime, inventory, serving if runtime.gpus else None)
        for runtime in RUNTIMES
        if runtime in readers or runtime.name in named or not readers
    }


def judge_stored(checkpoint: Checkpoint, target: Serve) -> tuple[Serving, dict[str, Verdict]]:
    """Assess and judge a stored checkpoint for a serving target."""
    inventory = Inventory.stored(checkpoint)
    serving = assess(checkpoint, inventory, target)
    return serving, judge(inventory, serving)


def computes_signed_scales(runtimes: Iterable[str], scheme: Scheme) -> bool:
    """Whether all these runtimes are shown to compute the scheme with negative scales, in any family."""
    shown = {runtime.name for runtime in RUNTIMES if runtime.computes_signed_scales}
    return scheme.admits_signed_scales and shown.issuperset(runtimes)


def _word(status: Status) -> str:
    return "untested" if status == "unknown" else status


def _worst(findings: Iterable[Finding]) -> Status:
    return min((finding.status for finding in findings), key=_WORST_FIRST.index, default="loads")


def _split_findings(serving: Serving, problems: Iterable[Problem]) -> Iterator[Finding]:
    for problem in problems:
        if problem.code in ("ranks-do-not-divide", "split-not-divided"):
            cause, remedy = problem.cause.removesuffix("."), problem.remedy.removesuffix(".")
            yield Finding("refuses", cause, remedy, problem.module, is_reported=True)
    if serving.target.gpus > 1 and not serving.cache:
        reason = "how this model is split over GPUs is not known"
        yield Finding("unknown", reason, "Try it in the runtime itself", is_reported=True)


def _on_target(runtime: Runtime, findings: Sequence[Finding], serving: Serving | None) -> Verdict:
    verdict = summarize(runtime.name, runtime.version(), runtime.basis, findings, runtime.gpus)
    if not (serving and (card := serving.gpu) and card.generation):
        return verdict
    restated = (_for_card(finding, card.name, card.generation) for finding in findings)
    return replace(verdict, findings=_worst_first(filter(None, restated)))


def _draft(
    runtime: Runtime, whole: Inventory, serving: Serving | None, of_model: Sequence[Finding]
) -> Verdict | None:
    """The draft loads beside the model, so the model's findings hold for it too."""
    if not runtime.draft_check or (findings := runtime.draft_check(whole)) is None:
        return None
    findings += (*of_model, *_findings(runtime, whole.mtp))
    findings += _split_findings(serving, serving.draft_problems) if serving else ()
    return _on_target(runtime, list(dict.fromkeys(findings)), serving)


def _verdict(runtime: Runtime, whole: Inventory, serving: Serving | None) -> Verdict:
    inventory = whole.main
    findings = [
        *_findings(runtime, inventory),
        *(_split_findings(serving, serving.problems) if serving else ()),
    ]
    verdict = _on_target(runtime, findings, serving)
    generation = serving.gpu.generation if serving and serving.gpu else None
    if verdict.may_load:
        least = runtime.min_version(inventory) if runtime.min_version else verdict.version
        verdict = replace(verdict, min_version=least, draft=_draft(runtime, whole, serving, findings))
    if verdict.status == "loads" and runtime.is_computed and runtime.is_computed(inventory, generation):
        verdict = replace(verdict, basis="computed")
    schemes = {scheme for _, scheme in inventory.quantized}
    if not (verdict.capability and schemes) or inventory.matching.declared.is_foreign:
        return replace(verdict, capability=None)
    return replace(verdict, native_capability=max(verdict.capability, *map(native_capability, schemes)))


def summarize(
    runtime: str, version: str, basis: Basis, findings: Sequence[Finding], capabilities: Iterable[float]
) -> Verdict:
    gpus = {
        gpu: _worst(finding for finding in findings if finding.gpus is None or gpu in finding.gpus)
        for gpu in capabilities
    }
    possible = [gpu for gpu, status in gpus.items() if status == "loads"]
    least = min(possible or [gpu for gpu, status in gpus.items() if status == "unknown"], default=None)
    restated = filter(None, (_for_any_gpu(finding, least) for finding in findings))
    return Verdict(runtime, version, basis, _worst_first(restated), gpus, least)


def _worst_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda finding: _WORST_FIRST.index(finding.status)))


def _for_card(finding: Finding, card: str, generation: float) -> Finding | None:
    if finding.gpus is None:
        return finding
    if generation not in finding.gpus:
        return None
    names_it = GENERATIONS[generation] in finding.reason
    return finding if names_it else finding._replace(reason=f"on the {card}, {finding.reason}")


def _for_any_gpu(finding: Finding, least: float | None) -> Finding | None:
    """Restate a finding that applies to some GPUs, for a user who has named none.

    GPUs older than `least` are dropped, since the verdict gives that minimum. A failure on only some of the
    newer GPUs becomes "unknown".
    """
    if finding.gpus is None:
        return finding
    gpus = [gpu for gpu in finding.gpus if least is None or gpu >= least]
    if not gpus:
        return None
    reason = f"on {', '.join(map(gpu_name, gpus))}, {finding.reason}"
    return finding._replace(status=finding.status if least is None else "unknown", reason=reason)


def _findings(runtime: Runtime, inventory: Inventory) -> Iterator[Finding]:
    if inventory.container != runtime.container:
        reason = f"it does not read {inventory.container}"
        yield Finding("refuses", reason, f'Set container = "{runtime.container}"')
        return
    declared = inventory.matching.declared
    if not inventory.model_type and inventory.modules:
        remedy = "Put the model's config.json beside the weights"
        yield Finding("unknown", "config.json names no model_type", remedy)
    if inventory.is_damaged:
        yield Finding("unknown", "the checkpoint's files have faults", "Repair those first")
    for check in runtime.model_checks:
        yield from check(inventory)
    if runtime.container != COMPRESSED_TENSORS:  # the rest is about a quantization_config
        return
    if declared.is_foreign or (declared.groups and not declared.is_compressed):
        form = declared.method if declared.is_foreign else "an uncompressed legacy"
        remedy = "See the runtime's own list of formats, or convert it with a preset"
        yield Finding("unknown", f"the weights are in {form} format, which is not covered here", remedy)
        return
    if errors_in(declared.problems):
        yield Finding("refuses", "its quantization_config is malformed", "Repair config.json")
    elif declared.problems or declared.online_transforms:
        reason = "its quantization_config has settings or transforms that are untested"
        yield Finding("unknown", reason, "Try it in the runtime itself")
    yield from finding_for(
        inventory.all_misread(runtime.priority),
        "loads wrong",
        f"are stored in another scheme than it picks ({runtime.priority.text})",
        "Make the targets in config.json disjoint and true to the tensors",
    )
    if declared.groups or declared.kv_cache:
        yield from common.unloadable_anywhere(inventory)
        for check in runtime.quantization_checks:
            yield from check(inventory)
