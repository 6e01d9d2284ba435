"""Stored checkpoints as JSON. Keys may be added here, but never changed or removed."""

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.module import Module
from mqtui.plan.reports import Json, problems_json, scheme_json, source_json, verdicts_json
from mqtui.verification.checks import Verification


def verification_json(checkpoint: Checkpoint, verification: Verification) -> Json:
    return {
        "source": source_json(checkpoint),
        "ok": verification.ok,
        "values_checked": verification.values_checked,
        "runtimes": verdicts_json(verification.verdicts),
        "problems": problems_json(verification.problems),
    }


def module_json(checkpoint: Checkpoint, module: Module) -> Json:
    winner = checkpoint.matching.winner(module.name)
    declared = checkpoint.declared.groups or checkpoint.declared.not_converted
    return {
        "name": module.name,
        **scheme_json(module, module.format, module.scheme),
        "layout": module.layout,
        "size_bytes": module.size_bytes,
        "group": winner.group.name if winner else None,
        "target": winner.target if winner else None,
        "why": checkpoint.matching.explain(module.name) if declared else None,
    }
