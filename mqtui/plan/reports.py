"""Checkpoints, plans and verdicts as JSON. Keys may be added here, but never changed or removed."""

from collections.abc import Iterable
from typing import Any

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.module import Module
from mqtui.errors import Problem
from mqtui.formats.schemes import Scheme
from mqtui.plan.cost import cost_of, method_times
from mqtui.plan.destination import output_path
from mqtui.plan.entries import ModulePlan
from mqtui.plan.plan import Plan
from mqtui.plan.usage import Usage, planned_usage, stored_usage
from mqtui.preset.model import Preset
from mqtui.runtimes.serving.figures import Serving
from mqtui.runtimes.verdicts import Verdict

Json = dict[str, Any]


def scheme_json(module: Module, format: str, scheme: Scheme | None) -> Json:
    return {
        "role": module.role,
        "shape": list(module.shape),
        "format": format,
        "activation_bits": scheme.activation_bits if scheme else 16,
        "strategy": scheme.strategy if scheme else None,
        "group_size": scheme.group_size if scheme else None,
        "symmetric": scheme.symmetric if scheme else None,
        "scheme": scheme.label if scheme else None,
    }


def _entry_json(entry: ModulePlan) -> Json:
    """What all the modules of an entry have in common."""
    group = entry.choice.group
    return scheme_json(entry.module, entry.format, entry.scheme) | {
        "action": entry.action,
        "repacked": entry.repacked,
        "method": entry.method,
        "rounding": entry.rounding,
        "transform": entry.transform,
        "group": None if group is None else group + 1,
        "stored": entry.module.label,
        "size_bytes": entry.size_bytes // len(entry.modules),
    }


def modules_json(plan: Plan) -> list[Json]:
    """Every module that has tensors in the output."""
    described = ((entry, _entry_json(entry)) for entry in plan.entries if entry.tensor_count)
    return [{"name": name, **common} for entry, common in described for name in entry.names]


def problems_json(problems: Iterable[Problem]) -> list[Json]:
    return [problem.json() for problem in problems]


def verdicts_json(verdicts: dict[str, Verdict]) -> Json:
    return {
        runtime: {
            **_verdict_json(verdict),
            "least_gpu": verdict.least_gpu,
            "version": verdict.version,
            "min_version": verdict.min_version,
            "logit_error": verdict.logit_error,
            "native_gpu": verdict.native_gpu,
            "draft": verdict.draft and _verdict_json(verdict.draft),
        }
        for runtime, verdict in verdicts.items()
    }


def _verdict_json(verdict: Verdict) -> Json:
    return {
        "verdict": verdict.status,
        "reason": "; ".join(finding.reason for finding in verdict.findings) or None,
        "remedy": "; ".join(dict.fromkeys(finding.remedy for finding in verdict.findings)) or None,
        "basis": verdict.basis,
        "gpus": {str(capability): status for capability, status in verdict.gpus.items()},
    }


def source_json(checkpoint: Checkpoint) -> Json:
    return {
        "name": checkpoint.name,
        "revision": checkpoint.source.revision,
        "adapter": checkpoint.adapter and checkpoint.adapter.address,
        "model_type": checkpoint.model_type or None,
        "quant_method": checkpoint.declared.method,
        "tensors": len(checkpoint.tensors),
        "shards": len(checkpoint.shards),
        "size_bytes": checkpoint.size_bytes,
    }


def output_json(plan: Plan) -> Json:
    return {
        "tensors": sum(len(shard.listed) for shard in plan.shards),
        "shards": len(plan.shards),
        "size_bytes": plan.size_bytes,
        "bits_per_weight": round(plan.bits_per_weight, 3),
        "quantized_bits_per_weight": plan.quantized_bits_per_weight
        and round(plan.quantized_bits_per_weight, 3),
        "quantization_config": plan.quantization_config,
        "smoothed_tensors": plan.transformed_tensors,
    }


def _serve_json(serving: Serving, usage: Usage) -> Json:
    offer = usage.speculative
    speculative = offer and offer.serving.json() | {"command": offer.command}
    return serving.json() | {"command": usage.server, "speculative": speculative}


def planned_serve_json(plan: Plan, output: str) -> Json | None:
    return _serve_json(plan.serving, planned_usage(plan, output)) if plan.serving else None


def stored_serve_json(checkpoint: Checkpoint, serving: Serving | None, revision: str | None) -> Json | None:
    usage = serving and stored_usage(checkpoint, Preset(serve=serving.target), revision)
    return _serve_json(serving, usage) if serving and usage else None


def plan_json(plan: Plan, problems: Iterable[Problem], output: str | None = None, smoke: bool = True) -> Json:
    files = plan.side_files
    return {
        "source": source_json(plan.checkpoint),
        "modules": modules_json(plan),
        "output": output_json(plan),
        "runtimes": verdicts_json(plan.verdicts),
        "serve": planned_serve_json(plan, str(output_path(plan, output))),
        "files": {"copied": sorted(files.copied()), "left_out": files.left_out()},
        "auto": plan.auto and plan.auto._asdict() | {"elapsed_s": method_times(plan, smoke=smoke)},
        "cost": cost_of(plan, smoke=smoke)._asdict(),
        "problems": problems_json(problems),
    }
