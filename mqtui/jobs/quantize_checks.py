"""Refusals of a quantization job that can be foreseen without torch, so that `plan` makes them too."""

import sys
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import islice

from mqtui.checkpoint.tasks import generates, task_of
from mqtui.data.documents import parse_document
from mqtui.data.files import Files
from mqtui.data.hub import no_datasets_package
from mqtui.data.images import require_taken
from mqtui.data.records import no_text
from mqtui.data.sampling import FULLY_CHECKED
from mqtui.engine.job_models import JobOptions
from mqtui.errors import InputError, Problem
from mqtui.plan.destination import missing_shards
from mqtui.plan.machine import this_machine
from mqtui.plan.memory import Footprint
from mqtui.plan.plan import Plan
from mqtui.plan.runnable import is_known_type, needs_own_code, takes_text
from mqtui.text import size_text
from mqtui.verification.figures import requires_kl

_MOST_CHECKED_BYTES = 100_000_000  # a larger file takes seconds to index, and is left to the job


def check_text(plan: Plan) -> tuple[Problem, ...]:
    """Whether the first records of the user's calibration data can be used."""
    settings, path = plan.preset.calibration, plan.preset.calibration_file
    if not (plan.needs_calibration and settings.names_data):
        return ()
    if path is None:
        is_installed = "datasets" in sys.modules or find_spec("datasets")
        return () if is_installed else no_datasets_package(settings.data).problems
    if not path.exists():
        return ()
    files, has_text, count = Files(path), False, 0
    try:
        if files.taken[0].stat().st_size > _MOST_CHECKED_BYTES:
            return ()
        for document in map(parse_document, islice(files, FULLY_CHECKED)):
            require_taken(document.images, plan.checkpoint, decode=False)
            has_text, count = has_text or bool(document.content), count + 1
    except InputError as error:
        return error.problems
    return () if has_text or count == FULLY_CHECKED else no_text(settings.data).problems


def check_max_kl(plan: Plan, options: JobOptions) -> Iterator[Problem]:
    """A max_kl that the user gave stops the job if the smoke test cannot measure a KL."""
    if options.smoke and requires_kl(plan.preset.smoke) and (obstacle := _why_no_kl(plan, options)):
        reason, named = obstacle
        cause = f"max_kl = {plan.preset.smoke.kl_limit:g} cannot be checked, as {reason}."
        remedy = "Fix that, or give no max_kl." if named else "Give no max_kl."
        yield Problem("error", cause, remedy, code="kl-not-checked", where="smoke.max_kl", options=named)


def _why_no_kl(plan: Plan, options: JobOptions) -> tuple[str, tuple[str, ...]] | None:
    """The reason, and the options that could remove it."""
    checkpoint, task = plan.checkpoint, task_of(plan.checkpoint)
    if needs_own_code(checkpoint):
        if not options.trust_remote_code:
            return "the model comes with its own code, which is not trusted", ("trust_remote_code",)
    elif not is_known_type(checkpoint.model_type):
        return "transformers does not know the model's type", ()
    if not takes_text(checkpoint):
        return "the model takes no text", ()
    is_reranker = task == "text-classification" and len(checkpoint.config.get("id2label") or ()) == 1
    if is_reranker or task in ("sentence-similarity", "feature-extraction"):
        return "the model's outputs are not probabilities, so they have no KL", ()
    if options.drop_source and missing_shards(plan):
        return "the original's weights will not be at hand", ("drop_source",)
    footprint, machine = Footprint.of(checkpoint), this_machine(options.device).idle()
    needed_bytes = footprint.streaming_bytes()
    has_room = needed_bytes <= machine.device_free_bytes or footprint.running_bytes() <= machine.free_bytes
    if generates(checkpoint) and not has_room:
        lack = f"{size_text(needed_bytes)} of memory, which is too much for {machine.device_name}"
        return f"running the original needs {lack}", ("device",)
    return None
