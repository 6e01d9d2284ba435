"""One job from end to end: check, calibrate, stream, verify, smoke-test, and move the output into place."""

import time
from contextlib import closing, nullcontext
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from mqtui.checkpoint.adapter import ADAPTER_WEIGHTS
from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.digests import Reading, SourceWatch, cached_digest, file_sha256
from mqtui.checkpoint.side_files import require_cached
from mqtui.engine.context import RunContext
from mqtui.engine.finish import check_errors, finished_output, unchanged_digests, verify_against_plan
from mqtui.engine.hardware.checked import Rejection
from mqtui.engine.hardware.devices import choose_hardware, reads_fp8, writes_fp8
from mqtui.engine.hardware.ranks import ALONE, Ranks
from mqtui.engine.hardware.self_test import self_test
from mqtui.engine.io.downloads import Downloads
from mqtui.engine.io.journal import ON_BUILTIN_TEXT, TOWER_ON, Journal, Record, relative_errors
from mqtui.engine.io.output import Output
from mqtui.engine.io.reader import Reader
from mqtui.engine.io.small_files import update_small_files, write_small_files
from mqtui.engine.io.workspace import Workspace
from mqtui.engine.job_models import JobOptions, OutputSummary, QuantizeResult, Status, WorstError
from mqtui.engine.quantize.damage import DamagedWeights
from mqtui.engine.resume import pending_batches, recover
from mqtui.engine.smoke_stage import SmokeStage
from mqtui.engine.steps import QUANTIZING, numbering
from mqtui.engine.stream import Streamer
from mqtui.engine.tasks import share
from mqtui.errors import InputError, JobError, MqtuiError, require_no_errors
from mqtui.events import Emit, Note, Stage, discard
from mqtui.plan.cost import check_machine, scratch_bytes
from mqtui.plan.destination import check_disk, check_placement, output_path
from mqtui.plan.machine import this_machine
from mqtui.plan.plan import Plan
from mqtui.plan.reports import output_json, problems_json, source_json, verdicts_json
from mqtui.plan.usage import planned_usage
from mqtui.preset.methods import UNCALIBRATED
from mqtui.text import counted
from mqtui.verification.figures import SmokeRecord, SmokeResult
from mqtui.verification.manifest import Manifest, SpotCheck, fingerprint, make_manifest, read_manifest
from mqtui.verification.schemes import weights_in

_LESS_MEMORY = (
    "Close other programs, or choose another device; finished work is kept. "
    "Calibration needs less with fewer samples, a lower sequence_length or a quicker method."
)
_MODEL_FAULTS = ("cannot-calibrate", "model-does-not-run", "unknown-experts")
"""The codes of calibration's failures that only running the model reveals."""


def run_job(plan: Plan, options: JobOptions, emit: Emit = discard) -> QuantizeResult:
    """Run the plan and describe the result. Under torchrun, only rank 0's description is complete."""
    plan.require_sound()
    try:
        return _Job(plan, options, emit).run()
    except OSError as error:
        where = f" on {error.filename}" if error.filename else ""
        raise JobError(
            f"Reading or writing failed{where}: {error.strerror or error}. Nothing was replaced.",
            "Free some space or repair the disk; the same job then carries on.",
            code="disk-fault",
            where=error.filename and str(error.filename),
        ) from None


class _Written(NamedTuple):
    """What all the ranks together have to report of the filled shards."""

    errors: dict[str, float]
    checksums: dict[str, str]
    readings: list[Reading]
    rejections: list[Rejection]
    on_builtin_text: bool
    tower_images: str | None


class _Job:
    def __init__(self, plan: Plan, options: JobOptions, emit: Emit) -> None:
        self._started = time.monotonic()
        self._plan, self._options = plan, options
        self._ranks = Ranks()
        self._emit = numbering(plan, options.smoke, emit) if self._ranks.leads else discard
        fp8 = reads_fp8(plan.checkpoint) or writes_fp8(plan)
        self._hardware = choose_hardware(
            options.device, options.backend, emit, fp8=fp8, local_rank=self._ranks.local_rank
        )
        self._workspace = Workspace(output_path(plan, options.output))
        self._fingerprint = fingerprint(plan)
        self._context = RunContext(self._hardware, self._emit, self._ranks, options.trust_remote_code)
        self._smoke_stage = SmokeStage(plan, self._context)
        self._side_files: dict[str, Path] = {}
        self._unfinished: Manifest | None = None
        """Of an earlier attempt that got as far as the smoke test."""
        require_no_errors(check_placement(plan, self._workspace.output))

    def run(self) -> QuantizeResult:
        ranks = self._ranks
        with (
            self._hardware.in_use(_LESS_MEMORY, "device", "method"),
            self._workspace.locked() if ranks.leads else nullcontext(),
        ):
            with ranks.joined():
                self._require_one_method()
                finished = self._finished() if ranks.leads else None
                if ranks.by_leader(lambda: finished is not None):
                    return self._confirm(*finished) if finished else self._result("already done")
                self_test(self._plan, self._hardware)
                filled = self._write(*ranks.by_leader(self._prepare))
            return self._finish(filled) if ranks.leads else self._result("done")

    def _require_one_method(self) -> None:
        """Ranks on unlike machines may each have made another choice for `auto`."""
        chosen = {" and ".join(own) for own in self._ranks.gather(self._plan.methods)}
        if len(chosen) > 1:
            cause = f"The ranks' machines differ, and so do their methods: {'; '.join(sorted(chosen))}."
            raise InputError(cause, "Name the method.", code="ranks-disagree", options=("method",))

    def _finished(self) -> tuple[Checkpoint, Manifest] | None:
        if self._options.force:
            return None
        return finished_output(self._plan, self._fingerprint, self._workspace.output, self._emit)

    def _confirm(self, written: Checkpoint, manifest: Manifest) -> QuantizeResult:
        """An output that is already there must still pass today's smoke test."""
        self._workspace.discard()
        self._fetch_side_files()
        smoke = self._smoke(written, manifest.smoke, "The output is left as it is.")
        update_small_files(self._plan, self._workspace.output, self._side_files, self._emit)
        return self._result("already done", weights=weights_in(manifest), smoke=smoke)

    def _fetch_side_files(self) -> None:
        files = self._plan.side_files
        require_no_errors(files.problems())
        self._side_files, problems = files.fetch()
        for problem in problems:
            self._emit(Note.of(problem))

    def _prepare(self) -> tuple[dict[str, Record], list[Reading]]:
        """Find whatever would stop the job later, and make the work folder ready.

        Returns what earlier runs have done, and what they read for it.
        """
        plan, workspace, options = self._plan, self._workspace, self._options
        workspace.require_replaceable(plan, options.force)
        device = self._hardware.device_names[0]
        require_no_errors(check_machine(plan, this_machine(device, options.trust_remote_code)))
        self._fetch_side_files()
        if options.smoke:
            self._smoke_stage.announce(options.drop_source)
        if adapter := plan.checkpoint.adapter:
            self._emit(
                Stage(message=f"Merging {adapter.name} into {counted(len(adapter.changes), 'tensor')}")
            )
            adapter.source.fetch(ADAPTER_WEIGHTS)
        self._unfinished = read_manifest(workspace.checkpoint)
        work = recover(plan, workspace, self._fingerprint, self._emit)
        if plan.checkpoint.source.offline:
            pending, _ = pending_batches(plan, work.done if work else {})
            require_cached(
                plan.checkpoint.source, sorted({file for batch in pending for file in batch.files})
            )
        require_no_errors(
            check_disk(plan, workspace.output, options.drop_source, scratch_bytes(plan, device))
        )
        if work is None:
            workspace.start(plan, self._fingerprint)
        return (work.done, work.read) if work else ({}, [])

    def _write(self, done: dict[str, Record], read: list[Reading]) -> _Written:
        """Fill the shards together with the other ranks."""
        plan, ranks, workspace = self._plan, self._ranks, self._workspace
        watch = SourceWatch(plan.checkpoint.source, read)
        output = Output(plan, workspace.checkpoint, Journal(workspace.folder, ranks.rank), done, watch)
        with closing(output.checksums), closing(watch):
            self._fill(output, watch)
            done = {key: record for part in ranks.gather(output.done) for key, record in part.items()}
            return _Written(
                relative_errors(done),
                self._checksums(output),
                list(chain(*ranks.gather(watch.readings()))),
                list(chain(*ranks.gather(self._hardware.backend.rejections))),
                ON_BUILTIN_TEXT in done,
                next((kind for kind, key in TOWER_ON.items() if key in done), None),
            )

    def _fill(self, output: Output, watch: SourceWatch) -> None:
        """Write this rank's part of the shards."""
        plan, ranks, workspace = self._plan, self._ranks, self._workspace
        own_folder = workspace.folder / f"downloads-{ranks.rank}" if self._options.drop_source else None
        downloads = Downloads(plan.checkpoint.source, plan.checkpoint.shards, own_folder, self._emit, watch)
        self._record_backend()
        try:
            if plan.needs_calibration:
                # Where disk is short, the ranks must not each download the whole source.
                team = ALONE if self._options.drop_source else ranks
                if ranks.leads or team is ranks:
                    self._calibrate(downloads, output, team)
                output.done = ranks.by_leader(lambda: output.done)
            self._stream(downloads, output)
        except BaseException as error:
            downloads.close(keep_files=True)
            in_vain = isinstance(error, DamagedWeights) or (isinstance(error, InputError) and not output.done)
            if in_vain and ranks.count == 1:
                workspace.discard()
            raise
        downloads.close(keep_files=False)
        self._record_backend()

    def _record_backend(self) -> None:
        """Back ends differ in a searched scale's last bits, so the manifest names all that took part."""
        (self._workspace.folder / f"{self._hardware.backend.name}.backend").touch()

    def _spot_check(self, rejections: list[Rejection]) -> SpotCheck:
        return SpotCheck(
            passed=sorted(path.stem for path in self._workspace.folder.glob("*.backend")),
            rejected=[rejection._asdict() for rejection in dict.fromkeys(rejections)],
        )

    def _calibrate(self, downloads: Downloads, output: Output, ranks: Ranks) -> None:
        from mqtui.engine.calibration.run import calibrate  # imports transformers, which takes seconds

        plan, hardware = self._plan, self._hardware
        reader = Reader(plan.checkpoint, hardware.backend, hardware.device, downloads.path)
        folder = self._workspace.folder / "calibration"
        try:
            calibrate(plan, reader, output, folder, replace(self._context, ranks=ranks))
        except MqtuiError as error:
            if error.code not in _MODEL_FAULTS or plan.with_method(UNCALIBRATED).needs_calibration:
                raise
            # Only `auto` asked for calibration, so the user may have no preset to change.
            remedy = f"Use the method {UNCALIBRATED}, which does not run the model."
            problems = (replace(own, remedy=remedy, options=("method",)) for own in error.problems)
            raise error.of(problems) from error

    def _stream(self, downloads: Downloads, output: Output) -> None:
        ranks = self._ranks
        batches, done_bytes = pending_batches(self._plan, output.done)
        pending, done_bytes = share(batches, ranks.rank, ranks.count), done_bytes // ranks.count
        checked = "" if self._hardware.backend.name == "reference" else ", which passed their spot check"
        self._emit(Stage(message=f"Quantizing on {self._hardware.description}{checked}"))
        label = QUANTIZING if ranks.count == 1 else f"{QUANTIZING} (rank 0 of {ranks.count})"
        Streamer(self._plan, self._hardware, downloads, output).run(pending, done_bytes, label, self._emit)

    def _checksums(self, output: Output) -> dict[str, str]:
        self._emit(Stage(message="Verifying"))
        ranks = self._ranks
        shards = self._plan.shards[ranks.rank :: ranks.count]
        own = output.checksums.of(self._workspace.checkpoint / shard.file for shard in shards)
        return {file: digest for part in ranks.gather(own) for file, digest in part.items()}

    def _finish(self, filled: _Written) -> QuantizeResult:
        plan, workspace, errors = self._plan, self._workspace, filled.errors
        digests = unchanged_digests(plan, self._fingerprint, filled.readings)
        backend = self._hardware.backend.name
        plan = plan.on_builtin_text() if filled.on_builtin_text else plan
        spot_check = self._spot_check(filled.rejections)
        on_cpu = self._hardware.device.type == "cpu"
        manifest = make_manifest(
            plan, self._fingerprint, backend, spot_check, errors, filled.checksums, digests, on_cpu
        ).model_copy(update={"tower_images": filled.tower_images})
        write_small_files(plan, workspace.checkpoint, self._side_files, manifest)
        try:
            check_errors(plan, errors, self._emit)
            written = verify_against_plan(plan, workspace.checkpoint)
        except JobError:
            workspace.discard()  # resuming would only arrive here again
            raise
        kept = f"The checkpoint is kept in {workspace.checkpoint}; without the smoke test, the job finishes."
        if smoke := self._smoke(written, self._earlier_smoke(filled.checksums, digests), kept):
            update_small_files(plan, workspace.checkpoint, self._side_files, self._emit)
        workspace.require_replaceable(plan, self._options.force)
        workspace.move_into_place()
        for file, checksum in filled.checksums.items():
            cached_digest(file_sha256, workspace.output / file, checksum)
        worst = max(errors, key=errors.__getitem__, default=None)
        worst_error = WorstError(module=worst, relative_error=errors[worst]) if worst else None
        return self._result(
            "done", weights=weights_in(manifest), worst_error=worst_error, smoke=smoke, spot_check=spot_check
        )

    def _earlier_smoke(self, checksums: dict[str, str], digests: dict[str, str]) -> SmokeRecord | None:
        if not (earlier := self._unfinished):
            return None
        then = earlier.fingerprint, earlier.source.digests, {own.file: own.sha256 for own in earlier.shards}
        is_measured = earlier.smoke and earlier.smoke.kl is not None
        return earlier.smoke if is_measured and then == (self._fingerprint, digests, checksums) else None

    def _smoke(self, written: Checkpoint, earlier: SmokeRecord | None, remedy: str) -> SmokeResult | None:
        if not self._options.smoke:
            self._smoke_stage.waive()
            return None
        try:
            return self._smoke_stage.test(written, earlier, remedy)
        except JobError as error:
            raise JobError.of(error.problems, self._result("failed").model_dump() | error.result) from None

    def _result(self, status: Status, **found: Any) -> QuantizeResult:
        plan, usage = self._plan, planned_usage(self._plan, str(self._workspace.output))
        return QuantizeResult(
            status=status,
            source=source_json(plan.checkpoint),
            output=OutputSummary(path=str(self._workspace.output), **output_json(plan)),
            backend=self._hardware.backend.name,
            devices=list(self._hardware.device_names),
            ranks=self._ranks.count,
            elapsed_s=round(time.monotonic() - self._started, 2),
            runtimes=verdicts_json(plan.verdicts),
            problems=problems_json(plan.problems),
            command=usage.command,
            ollama_command=usage.ollama,
            **found,
        )
