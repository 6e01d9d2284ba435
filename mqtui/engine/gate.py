"""The smoke test as a job's gate: what is said of it before the work, when it runs, and what is recorded.

transformers takes seconds to import, so a job without a smoke test never does.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.files import MANIFEST
from mqtui.engine.context import RunContext
from mqtui.engine.io.files import make_durable
from mqtui.errors import InputError, JobError, MqtuiError
from mqtui.events import Event, Note
from mqtui.plan.destination import missing_shards
from mqtui.plan.plan import Plan
from mqtui.verification.manifest import (
    SmokeRecord,
    is_gate,
    read_manifest,
    record_smoke,
    require_within_max_kl,
)


class Gate:
    def __init__(self, plan: Plan, context: RunContext) -> None:
        self._plan, self._hardware, self._emit = plan, context.hardware, context.emit
        self._settings, self._trusted = plan.preset.smoke, context.trust_remote_code
        self._said: set[Note] = set()

    def announce(self, drop_source: bool) -> None:
        """Say now what the test will not be able to do, and refuse if that is to hold a given max_kl."""
        from mqtui.engine.evaluation.purpose import purpose_of, why_not_runnable
        from mqtui.engine.evaluation.smoke import gate_unchecked, skipping, why_no_comparison, why_no_kl
        from mqtui.engine.evaluation.smoke_models import require_fitting_config

        source = self._plan.checkpoint
        skipped = why_not_runnable(source, self._trusted)
        if not skipped and purpose_of(source) == "generator":
            require_fitting_config(source, self._trusted)
        dropped = drop_source and missing_shards(self._plan)
        obstacle = skipped or why_no_comparison(None if dropped else source, self._hardware.device)
        if is_gate(self._settings) and (unchecked := obstacle or why_no_kl(source)):
            raise InputError.of([gate_unchecked(self._settings, unchecked)])
        if obstacle:
            note = skipping(obstacle, wholly=bool(skipped))
            self._said.add(note)
            self._emit(note)

    def waive(self) -> None:
        """The user has turned the test off."""
        if is_gate(self._settings):
            message = f"The smoke test is off, so max_kl = {self._settings.max_kl:g} is not checked."
            self._emit(Note(message=message, severity="warning", options=("smoke",)))

    def test(self, written: Checkpoint, earlier: SmokeRecord | None, remedy: str) -> dict[str, Any]:
        """Judge the checkpoint, and record that in its manifest. `remedy` is added to any failure's.

        `earlier` is the record of these very weights. What it has measured is not measured again.
        """
        try:
            result = earlier.result() if earlier and self.is_answered_by(earlier) else self._run(written)
            require_within_max_kl(self._settings, result)
        except MqtuiError as error:
            self._record_failure(written, earlier, error)
            *others, last = error.problems
            last = replace(last, remedy=f"{last.remedy} {remedy}".lstrip(), options=(*last.options, "smoke"))
            raise JobError.of([*others, last], {"smoke": error.result or None}) from None
        is_compared = any(result.get(key) is not None for key in ("kl", "cosine", "rank_agreement"))
        status = "skipped" if result["skipped"] else "passed" if is_compared else "not compared"
        _record(written, SmokeRecord.of(status, self._settings, result))
        return result

    def is_answered_by(self, record: SmokeRecord) -> bool:
        """Whether an earlier run made today's test, whatever its max_kl was."""
        settings = self._settings
        if record.kl is None:
            return record.status == "passed" and not is_gate(settings)
        return (record.prompts, record.max_new_tokens) == (settings.prompts, settings.max_new_tokens)

    def _run(self, written: Checkpoint) -> dict[str, Any]:
        from mqtui.engine.evaluation.smoke import smoke_test

        plan, settings = self._plan, self._settings
        original = plan.checkpoint if is_gate(settings) or not missing_shards(plan) else None
        return smoke_test(written, original, settings, self._hardware, self._tell, None, self._trusted)

    def _record_failure(self, written: Checkpoint, earlier: SmokeRecord | None, error: MqtuiError) -> None:
        """A stricter max_kl, or a test that could not be made, takes nothing from a good result."""
        record = SmokeRecord.of("failed", self._settings, error.result)
        if earlier and record.kl is not None and (earlier.max_kl is None or record.kl <= earlier.max_kl):
            record = record.model_copy(update={"status": "passed", "max_kl": earlier.max_kl})
        is_untested = error.code == "kl-not-checked" or (earlier and earlier.status == "passed")
        if record.kl is not None or not is_untested:
            _record(written, record)

    def _tell(self, event: Event) -> None:
        if event not in self._said:
            self._emit(event)


def _record(written: Checkpoint, record: SmokeRecord) -> None:
    """A finished output may have been made read-only."""
    manifest = read_manifest(folder := Path(written.name))
    if manifest and manifest.smoke != record and os.access(folder, os.W_OK):
        record_smoke(folder, record)
        make_durable(folder / MANIFEST)
