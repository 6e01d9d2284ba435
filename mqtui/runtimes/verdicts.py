"""Whether each runtime would load a checkpoint, from the table in `rules`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mqtui.checkpoint.checkpoint import cohorts_text
from mqtui.checkpoint.matching import PRIORITY
from mqtui.errors import Problem, Severity
from mqtui.preset.model import RUNTIMES
from mqtui.runtimes import families
from mqtui.runtimes.cases import Case
from mqtui.runtimes.rules import GPU_GENERATIONS, RULES, VERSIONS, Status, least_capability
from mqtui.runtimes.subject import Item, Subject
from mqtui.text import names_text

_WORST_FIRST: tuple[Status, ...] = ("refuses", "loads wrong", "unknown", "loads")


class Finding(NamedTuple):
    status: Status
    reason: str
    remedy: str
    module: str | None = None


@dataclass(frozen=True)
class Verdict:
    runtime: str
    findings: tuple[Finding, ...]
    capability: float | None
    """The least CUDA compute capability, where one is needed and known."""

    @property
    def status(self) -> Status:
        return min((each.status for each in self.findings), key=_WORST_FIRST.index, default="loads")

    @property
    def version(self) -> str:
        """The version that the rules were read from."""
        return VERSIONS[self.runtime]

    @property
    def least_gpu(self) -> str | None:
        return f"{GPU_GENERATIONS[self.capability]} ({self.capability})" if self.capability else None

    def problems(self, required: bool) -> Iterator[Problem]:
        """Findings stop or warn only for a runtime that the preset names."""
        for finding in self.findings:
            severity: Severity = "warning" if finding.status == "unknown" else "error"
            way_out = f", or take {self.runtime} out of runtimes" if required and severity == "error" else ""
            message = f"{self.runtime} {finding.status}: {finding.reason}. {finding.remedy}{way_out}."
            yield Problem(severity if required else "note", message, module=finding.module)


def judge(subject: Subject) -> dict[str, Verdict]:
    findings = {runtime: list(_about_the_config(subject, runtime)) for runtime in RUNTIMES}
    declared = subject.matching.declared
    if not declared.is_foreign and declared.is_compressed:
        overlaps = any(len(hits) > 1 for hits in subject.matching.hits.values())
        suspects = [item for item in subject.items if overlaps or subject.misread(item, "transformers")]
        for runtime in RUNTIMES:
            if misread := [item for item in suspects if subject.misread(item, runtime)]:
                reason = f"are stored in another scheme than it picks ({PRIORITY[runtime]})"
                remedy = "Make the targets in config.json disjoint and true to the tensors"
                findings[runtime].append(_finding("loads wrong", misread, reason, remedy))
        cases = [Case(subject, item) for item in subject.items] if declared.groups else []
        for rule in RULES:
            if items := [case.item for case in cases if rule.applies(case)]:
                finding = _finding(rule.status, items, rule.reason, rule.remedy)
                for runtime in rule.runtimes:
                    findings[runtime].append(finding)
    schemes = set() if declared.is_foreign else {item.scheme for item in subject.items if item.scheme}
    return {
        runtime: Verdict(
            runtime,
            tuple(sorted(findings[runtime], key=lambda finding: _WORST_FIRST.index(finding.status))),
            max(filter(None, (least_capability(runtime, scheme) for scheme in schemes)), default=None),
        )
        for runtime in RUNTIMES
    }


def _finding(status: Status, items: list[Item], reason: str, remedy: str) -> Finding:
    return Finding(status, f"{cohorts_text(item.modules for item in items)} {reason}", remedy, items[0].name)


def _about_the_config(subject: Subject, runtime: str) -> Iterator[Finding]:
    declared = subject.matching.declared
    if not subject.model_type:
        yield Finding(
            "unknown", "config.json names no model_type", "Put the model's config.json beside the weights"
        )
    if declared.is_foreign or not declared.is_compressed:
        form = declared.method if declared.is_foreign else "an uncompressed legacy"
        remedy = "See the runtime's own list of formats, or convert it with a preset"
        yield Finding("unknown", f"the weights are in {form} format, which these rules do not cover", remedy)
        return
    if runtime == "transformers" and declared.groups and subject.model_type not in (*families.TRIED, ""):
        reason = f"quantized models of the family {subject.model_type!r} were never tried in it"
        yield Finding("unknown", reason, "The smoke test will show")
    if runtime == "transformers" and any("actorder" in group.extras for group in declared.groups):
        reason = 'compressed-tensors no longer reads actorder "group"'
        yield Finding("refuses", reason, "Select those modules in a preset to requantize them")
    if declared.problems:
        yield Finding("refuses", "its quantization_config is malformed", "Repair config.json")
    if (cache := declared.kv_cache) and runtime in ("vllm", "sglang"):
        strategies = ("tensor", "attn_head") if runtime == "vllm" else ("tensor",)
        if (cache.bits, cache.type, cache.symmetric) != (
            8,
            "float",
            True,
        ) or cache.strategy not in strategies:
            reason = f"the KV cache must be symmetric FP8 per {' or '.join(strategies)}"
            yield Finding("refuses", reason, "Remove kv_cache_scheme and its scales")
    if runtime == "tensorrt-llm" and len(declared.groups) > 1:
        classes = {hit.target for hits in subject.matching.hits.values() for hit in hits if hit.is_class}
        if targets := sorted(classes | {hit.target for hit in subject.matching.unmatched}):
            reason = f"{names_text(targets, 3)} name a class or match no module"
            yield Finding("refuses", reason, "Replace or remove those targets in config.json")
