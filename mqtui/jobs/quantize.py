"""The job that writes a checkpoint: quantize, verify and smoke-test."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from mqtui.engine.job_models import JobOptions, QuantizeResult
from mqtui.errors import Problem, errors_in, require_no_errors
from mqtui.events import Emit, Note
from mqtui.jobs import library
from mqtui.jobs.database import DatabaseError
from mqtui.jobs.outcome import Outcome
from mqtui.jobs.quantize_checks import check_max_kl, check_text
from mqtui.jobs.recipe import Recipe
from mqtui.jobs.request import Request, is_leader
from mqtui.jobs.usage import in_use, users_of
from mqtui.plan import destination
from mqtui.plan.cost import check_machine, scratch_bytes
from mqtui.plan.machine import this_machine
from mqtui.plan.plan import Plan
from mqtui.verification.figures import SmokeResult
from mqtui.verification.manifest import fingerprint, read_manifest
from mqtui.verification.ownership import foreign_files


class QuantizeRequest(Request[QuantizeResult], JobOptions, frozen=True):
    resumable: ClassVar[bool] = True

    kind: Literal["quantize"] = "quantize"
    recipe: Recipe

    @classmethod
    def of(cls, plan: Plan, output: str | Path | None = None, **options: Any) -> Self:
        plan = plan.on(this_machine(options.get("device", "auto"), options.get("trust_remote_code", False)))
        return cls(recipe=Recipe.of(plan), output=destination.output_path(plan, output), **options)

    @property
    def title(self) -> str:
        return self.output.name

    @property
    def places(self) -> tuple[str, ...]:
        return self.recipe.model, str(self.output)

    def summary(self, result: QuantizeResult) -> str:
        return "already up to date" if result.status == "already done" else self.outcome(result).brief

    def outcome(self, result: QuantizeResult) -> Outcome:
        job = result.model_dump(include={"elapsed_s", "command", "ollama_command"})
        return Outcome.model_validate(
            vars(result.output) | vars(result.smoke or SmokeResult()) | vars(result.weights) | job
        )

    @cached_property
    def is_done(self) -> bool:
        """Whether the output already is this plan's."""
        manifest = None if self.force or "\0" in str(self.output) else read_manifest(self.output)
        return bool(manifest and manifest.fingerprint == fingerprint(self.recipe.plan))

    def _check(self) -> Iterator[Problem]:
        if not is_leader():  # it would find the leader's lock on the output
            return
        plan = self.recipe.plan
        yield from plan.problems
        if not errors_in(plan.problems):
            yield from plan.side_files.problems()
            yield from self._check_output(plan)

    def _check_output(self, plan: Plan) -> list[Problem]:
        """The engine checks again once it holds the lock."""
        output = self.output
        if problems := destination.check_placement(plan, output) or destination.check_lock(output):
            return problems
        if self.is_done:
            return []
        return [
            *destination.check_replaceable(output, foreign_files(output, plan.checkpoint.source), self.force),
            *check_machine(plan, this_machine(self.device, self.trust_remote_code)),
            *check_text(plan),
            *check_max_kl(plan, self),
            *destination.check_disk(plan, output, self.drop_source, scratch_bytes(plan, self.device)),
        ]

    def _perform(self, emit: Emit) -> QuantizeResult:
        from mqtui.engine.job import run_job

        if self.force and is_leader():  # only now, since a queued job's turn comes after those that run
            others = (own for own in users_of(self.output) if own.request.get("output") != str(self.output))
            require_no_errors(in_use(self.output, own.id[:8]) for own in others if own.state == "running")
        result = run_job(self.recipe.plan, self, emit)
        if is_leader():
            try:
                library.register(self.model_dump(), self.outcome(result), is_new=result.status == "done")
            except DatabaseError as error:
                emit(Note(message=f"The result is not in the library. {error}", severity="warning"))
        return result
