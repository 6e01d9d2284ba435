"""One job from end to end: guard, calibrate, stream, verify, smoke-test, publish."""

import time
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.engine.finish import check_errors, verify_against_plan, write_side_files
from mqtui.engine.hardware.checked import Rejection
from mqtui.engine.hardware.devices import choose_hardware
from mqtui.engine.hardware.ranks import Ranks
from mqtui.engine.hardware.rehearsal import reads_fp8, rehearse, writes_fp8
from mqtui.engine.io.downloads import Downloads
from mqtui.engine.io.output import Output, Record, read_journals, relative_errors
from mqtui.engine.io.reader import Reader
from mqtui.engine.io.workspace import Workspace
from mqtui.engine.quantize.quantizer import DamagedWeights
from mqtui.engine.stream import Streamer
from mqtui.engine.tasks import make_batches, share
from mqtui.errors import InputError, JobError, MqtuiError, errors_in, require_no_errors
from mqtui.events import Emit, Note, Stage, discard
from mqtui.plan.destination import check_disk, check_placement, missing_shards, output_path
from mqtui.plan.memory import check_machine
from mqtui.plan.plan import Plan
from mqtui.plan.reports import output_json, problems_json, source_json, verdicts_json
from mqtui.verification.manifest import fingerprint, make_manifest, read_manifest

_LESS_MEMORY = (
    "Lower the calibration's samples or sequence_length, close other programs, or choose another device; "
    "finished work is kept."
)


@dataclass(frozen=True)
class Options:
    """How a plan is run. None of this belongs in a preset."""

    output: str | Path | None = None
    device: str = "auto"
    backend: str = "auto"
    force: bool = False
    smoke: bool = True
    drop_source: bool = False
    trust_remote_code: bool = False


def run_job(plan: Plan, options: Options, emit: Emit = discard) -> dict[str, Any]:
    """Run the plan and describe the result. Under torchrun, only rank 0's description is complete."""
    plan.require_sound()
    try:
        return _Job(plan, options, emit).run()
    except OSError as error:
        where = f" on {error.filename}" if error.filename else ""
        raise JobError(
            f"Reading or writing failed{where}: {error.strerror or error}. Nothing was replaced. "
            "Free some space or repair the disk; the same command then carries on."
        ) from None


class _Job:
    def __init__(self, plan: Plan, options: Options, emit: Emit) -> None:
        self._started = time.monotonic()
        self._plan, self._options = plan, options
        self._ranks = Ranks()
        self._emit = emit if self._ranks.leads else discard
        fp8 = reads_fp8(plan.checkpoint) or writes_fp8(plan)
        self._hardware = choose_hardware(
            options.device, options.backend, emit, fp8=fp8, local_rank=self._ranks.local_rank
        )
        self._workspace = Workspace(output_path(plan, options.output))
        self._fingerprint = fingerprint(plan)
        self._rejections: list[Rejection] = []
        require_no_errors(check_placement(plan, self._workspace.output))

    def run(self) -> dict[str, Any]:
        ranks = self._ranks
        with (
            self._hardware.in_use(_LESS_MEMORY, "device"),
            self._workspace.locked() if ranks.leads else nullcontext(),
        ):
            with ranks.joined():
                if ranks.by_leader(self._is_finished):
                    return self._result("already done")
                rehearse(self._plan, self._hardware)
                output = self._open_output(ranks.by_leader(self._prepare))
                with closing(output.checksums):
                    done = self._fill(output)
                    checksums = self._checksums(output)
                self._rejections = [
                    own for part in ranks.gather(self._hardware.backend.rejections) for own in part
                ]
            return self._finish(done, checksums) if ranks.leads else self._result("done")

    def _is_finished(self) -> bool:
        output = self._workspace.output
        manifest = read_manifest(output)
        if self._options.force or not manifest or manifest.fingerprint != self._fingerprint:
            return False
        self._emit(Stage(message=f"Checking the existing {output}"))
        try:
            verify_against_plan(self._plan, output, checksums=True)
        except MqtuiError as error:
            raise InputError(
                f"{output} came from this plan but is damaged. {error} Add --force to redo it."
            ) from None
        self._workspace.discard()
        return True

    def _prepare(self) -> dict[str, Record]:
        """Make the work folder ready, and return what earlier runs have done in it."""
        plan, workspace = self._plan, self._workspace
        workspace.require_replaceable(plan, self._options.force)
        if errors := errors_in(check_machine(plan)):
            raise InputError("\n".join(error.message for error in errors))
        resuming = workspace.can_resume(plan, self._fingerprint)
        if resuming:
            self._emit(Note(message=f"Resuming the interrupted job in {workspace.folder}."))
        elif workspace.folder.exists():
            self._emit(Note(message="Starting afresh: the preset, source or version has changed."))
            workspace.discard()
        require_no_errors(check_disk(plan, workspace.output, self._options.drop_source))
        if not resuming:
            workspace.start(plan, self._fingerprint)
        return read_journals(workspace.folder)

    def _open_output(self, done: dict[str, Record]) -> Output:
        journal = self._workspace.folder / f"journal-{self._ranks.rank}.jsonl"
        return Output(self._plan, self._workspace.checkpoint, journal, done)

    def _fill(self, output: Output) -> dict[str, Record]:
        """Write this rank's part of the shards, and return everyone's records once all have."""
        plan, ranks, workspace = self._plan, self._ranks, self._workspace
        own_folder = workspace.folder / f"downloads-{ranks.rank}" if self._options.drop_source else None
        downloads = Downloads(plan.checkpoint.source, plan.checkpoint.shards, own_folder, self._emit)
        self._sign()
        try:
            if plan.needs_calibration:
                output.done = ranks.by_leader(lambda: self._calibrate(downloads, output))
            self._stream(downloads, output)
        except BaseException as error:
            downloads.close(keep_files=True)
            in_vain = isinstance(error, DamagedWeights) or (isinstance(error, InputError) and not output.done)
            if in_vain and ranks.count == 1:
                workspace.discard()
            raise
        downloads.close(keep_files=False)
        self._sign()
        return {key: record for part in ranks.gather(output.done) for key, record in part.items()}

    def _sign(self) -> None:
        """Back ends differ in a searched scale's last bits, so the manifest names all that took part."""
        (self._workspace.folder / f"{self._hardware.backend.name}.backend").touch()

    def _spot_check(self) -> dict[str, Any]:
        return {
            "passed": sorted(path.stem for path in self._workspace.folder.glob("*.backend")),
            "rejected": [rejection._asdict() for rejection in dict.fromkeys(self._rejections)],
        }

    def _calibrate(self, downloads: Downloads, output: Output) -> dict[str, Record]:
        from mqtui.engine.calibration.run import calibrate  # imports transformers, which takes seconds

        plan, hardware = self._plan, self._hardware
        reader = Reader(plan.checkpoint, hardware.backend, hardware.device, downloads.path)
        folder = self._workspace.folder / "calibration"
        calibrate(plan, reader, output, folder, self._emit, trust_remote_code=self._options.trust_remote_code)
        return output.done

    def _stream(self, downloads: Downloads, output: Output) -> None:
        ranks = self._ranks
        calibrated = {name for record in output.done.values() for name in record.tensors}
        batches = make_batches(self._plan, calibrated)
        pending = share([batch for batch in batches if batch.key not in output.done], ranks.rank, ranks.count)
        done_bytes = sum(batch.size_bytes for batch in batches if batch.key in output.done) // ranks.count
        checked = "" if self._hardware.backend.name == "reference" else ", which passed their spot check"
        self._emit(Stage(message=f"Quantizing with the {self._hardware.description}{checked}"))
        label = "Quantizing" if ranks.count == 1 else f"Quantizing (rank 0 of {ranks.count})"
        Streamer(self._plan, self._hardware, downloads, output).run(pending, done_bytes, label, self._emit)

    def _checksums(self, output: Output) -> dict[str, str]:
        self._emit(Stage(message="Verifying"))
        ranks = self._ranks
        shards = self._plan.shards[ranks.rank :: ranks.count]
        own = output.checksums.of(self._workspace.checkpoint / shard.file for shard in shards)
        return {file: digest for part in ranks.gather(own) for file, digest in part.items()}

    def _finish(self, done: dict[str, Record], checksums: dict[str, str]) -> dict[str, Any]:
        plan, workspace = self._plan, self._workspace
        errors = relative_errors(done)
        manifest = make_manifest(plan, self._fingerprint, self._hardware.backend.name, errors, checksums)
        spot_check = manifest["spot_check"] = self._spot_check()
        write_side_files(plan, workspace.checkpoint, manifest)
        try:
            if fingerprint(plan) != self._fingerprint:
                raise JobError("The source changed while it was being read. Run the job again.")
            check_errors(plan, errors, self._emit)
            written = verify_against_plan(plan, workspace.checkpoint)
        except JobError:
            workspace.discard()  # resuming would only arrive here again
            raise
        smoke = self._smoke(written) if self._options.smoke else None
        workspace.require_replaceable(plan, self._options.force)
        workspace.publish()
        worst = max(errors, key=errors.__getitem__, default=None)
        worst_error = {"module": worst, "relative_error": errors[worst]} if worst else None
        return self._result("done") | {"worst_error": worst_error, "smoke": smoke, "spot_check": spot_check}

    def _smoke(self, written: Checkpoint) -> dict[str, Any]:
        from mqtui.engine.evaluation.smoke import smoke_test  # imports transformers

        plan, trusted = self._plan, self._options.trust_remote_code
        original = None if missing_shards(plan) else plan.checkpoint
        try:
            return smoke_test(written, original, plan.preset.smoke, self._hardware, self._emit, None, trusted)
        except MqtuiError as error:
            advice = f"The checkpoint is kept in {self._workspace.checkpoint}; --no-smoke publishes it."
            raise JobError(f"{error}\n{advice}") from None

    def _result(self, status: str) -> dict[str, Any]:
        plan = self._plan
        return {
            "status": status,
            "source": source_json(plan.checkpoint),
            "output": {"path": str(self._workspace.output)} | output_json(plan),
            "backend": self._hardware.backend.name,
            "devices": [str(device) for device in self._hardware.devices],
            "ranks": self._ranks.count,
            "elapsed_s": round(time.monotonic() - self._started, 2),
            "runtimes": verdicts_json(plan.verdicts),
            "problems": problems_json(plan.problems),
            "worst_error": None,
            "smoke": None,
            "spot_check": None,
        }
