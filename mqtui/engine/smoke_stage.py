"""The smoke test at the end of a job: what is said of it before the work, when it runs, and what is recorded.

transformers takes seconds to import, so a job without a smoke test never imports it.
"""

import math
import os
from dataclasses import replace
from pathlib import Path

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.files import MANIFEST
from mqtui.engine.context import RunContext
from mqtui.engine.io.files import make_durable
from mqtui.errors import InputError, JobError, MqtuiError
from mqtui.events import Event, Note
from mqtui.plan.destination import missing_shards
from mqtui.plan.plan import Plan
from mqtui.verification.figures import SmokeRecord, SmokeResult, requires_kl
from mqtui.verification.manifest import read_manifest, write_manifest
from mqtui.verification.schemes import weights_of


class SmokeStage:
    """Fails a job whose checkpoint does not load, or whose KL is above `max_kl`."""

    def __init__(self, plan: Plan, context: RunContext) -> None:
        self._plan, self._context, self._settings = plan, context, plan.preset.smoke
        self._announced: Note | None = None

    def announce(self, drop_source: bool) -> None:
        """Warn now of what the test cannot do, and refuse the job if that is to check a given max_kl."""
        from mqtui.engine.evaluation.obstacles import check_comparison, why_not_runnable
        from mqtui.engine.evaluation.placement import require_fitting_config
        from mqtui.engine.evaluation.task_type import task_type_of

        source, context = self._plan.checkpoint, self._context
        skipped = why_not_runnable(source, context.trust_remote_code)
        if not skipped and task_type_of(source) == "generator":
            require_fitting_config(source, context.trust_remote_code)
        original = None if drop_source and missing_shards(self._plan) else source
        try:
            self._announced = check_comparison(
                source, original, self._settings, context.hardware.device, skipped
            )
        except JobError as error:
            raise InputError.of(error.problems) from None
        if self._announced:
            context.emit(self._announced)

    def waive(self) -> None:
        """The user has turned the test off."""
        if requires_kl(self._settings):
            message = f"The smoke test is off, so max_kl = {self._settings.kl_limit:g} is not checked."
            self._context.emit(Note(message=message, severity="warning", options=("smoke",)))

    def test(self, written: Checkpoint, earlier: SmokeRecord | None, remedy: str) -> SmokeResult:
        """Test the checkpoint, and record the result in its manifest. `remedy` is added to any failure's.

        `earlier` is a record of the same weights. What it has measured is not measured again.
        """
        try:
            if earlier and self._is_answered_by(earlier):
                result = SmokeResult.model_validate(vars(earlier) | vars(weights_of(written)))
            else:
                result = self._run(written)
            result.require_within(self._settings.kl_limit)
        except MqtuiError as error:
            self._record_failure(written, earlier, error)
            *others, last = error.problems
            last = replace(last, remedy=f"{last.remedy} {remedy}".lstrip(), options=(*last.options, "smoke"))
            raise JobError.of([*others, last], {"smoke": error.result or None}) from None
        status = "skipped" if result.skipped else "passed" if result.quality else "not compared"
        _record(written, SmokeRecord.of(status, self._settings, result))
        return result

    def _is_answered_by(self, record: SmokeRecord) -> bool:
        """Whether an earlier run made the same test as this one would, whatever its max_kl was."""
        settings = self._settings
        if record.kl is None:
            return record.status == "passed" and not requires_kl(settings)
        return (record.prompts, record.max_new_tokens) == (settings.prompts, settings.max_new_tokens)

    def _run(self, written: Checkpoint) -> SmokeResult:
        from mqtui.engine.evaluation.smoke import smoke_test

        plan, settings = self._plan, self._settings
        original = plan.checkpoint if requires_kl(settings) or not missing_shards(plan) else None
        return smoke_test(written, original, settings, replace(self._context, emit=self._emit_once))

    def _record_failure(self, written: Checkpoint, earlier: SmokeRecord | None, error: MqtuiError) -> None:
        """A checkpoint that has passed stays so under a stricter max_kl, or when a test cannot be made."""
        record = SmokeRecord.of("failed", self._settings, SmokeResult.model_validate(error.result))
        limit = math.inf if not earlier or earlier.max_kl is None else earlier.max_kl
        is_blind = record.picture and record.picture.is_broken(limit)
        if earlier and record.kl is not None and record.kl <= limit and not is_blind:
            record = record.model_copy(update={"status": "passed", "max_kl": earlier.max_kl})
        is_untested = error.code == "kl-not-checked" or (earlier and earlier.status == "passed")
        if record.kl is not None or not is_untested:
            _record(written, record)

    def _emit_once(self, event: Event) -> None:
        if event != self._announced:
            self._context.emit(event)


def _record(written: Checkpoint, record: SmokeRecord) -> None:
    """A finished output may have been made read-only."""
    manifest = read_manifest(folder := Path(written.name))
    if manifest and manifest.smoke != record and os.access(folder, os.W_OK):
        write_manifest(folder, manifest.model_copy(update={"smoke": record}))
        make_durable(folder / MANIFEST)
