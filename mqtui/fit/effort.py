"""How much a fit measures on a machine, and how long that takes. Both follow from the headers."""

from contextlib import suppress
from itertools import islice

from mqtui.checkpoint.checkpoint import Checkpoint, ModuleSet
from mqtui.checkpoint.roles import text_config
from mqtui.checkpoint.tasks import takes_images
from mqtui.containers.offer import offer_of
from mqtui.data.documents import parse_document
from mqtui.data.files import Files
from mqtui.data.sampling import FULLY_CHECKED
from mqtui.errors import InputError
from mqtui.fit.measurement import Rounding, fittable_module_sets
from mqtui.fit.options import FitOptions
from mqtui.formats.tensors import ceil_div
from mqtui.plan.calibration_cost import FRAGMENTATION, CalibrationCost
from mqtui.plan.duration import Work, Workloads, searching
from mqtui.plan.machine import Machine
from mqtui.plan.memory import Footprint
from mqtui.plan.plan import resolve
from mqtui.plan.runnable import calibration_obstacle, is_plain_text_model, needs_own_code, writes_text
from mqtui.plan.workload import text_shape
from mqtui.preset.methods import AUTO, UNCALIBRATED
from mqtui.preset.model import Calibration, Group, Preset
from mqtui.text import duration_text

MOST_MEASURING_S = 3600
"""What the effort `auto` may spend on running the model."""
BATCH_TOKENS = 512
SOLVED_ROWS = 512
"""How many of a module's rows a solver is tried on."""
UNWEIGHTED_ROWS = 64
"""How many show a module's weight error, which hardly differs between rows."""
_TRIED_ROWS, _FEWEST_TRIED_ROWS = 512, 32
_TRIED_EXPERTS = 8
_TRIAL_OPERATIONS = 20
_USUAL_PLANS = 4
_NO_ROOM = "One of its blocks does not fit in memory"

# For a CPU under True, and for a GPU under False. Ranking modules needs less text than GPTQ does.
_TEXT_SHAPES = {True: (32, 128), False: (64, 512)}
_PASSES = 4.5
"""Forward, forward again, back and the Fisher information, in forward passes over the same tokens."""


def tried_rows(modules: ModuleSet) -> int:
    """How many rows of each of these modules stand for all, when a scheme's error is measured."""
    return min(modules[0].shape[0], max(_FEWEST_TRIED_ROWS, _TRIED_ROWS // len(modules)))


def tried_modules(module_set: ModuleSet) -> ModuleSet:
    """The few of a layer's experts that stand for all, in a solver's trial and for weight error."""
    return module_set[:: ceil_div(len(module_set), _TRIED_EXPERTS)]


def measured_text(
    checkpoint: Checkpoint, base: Preset, rounding: Rounding, on_cpu: bool
) -> tuple[Calibration, int]:
    """The text to load, and how many of its rows to measure on."""
    given = base.calibration
    if rounding.solves:  # whose job needs its longer text anyway
        return given, ceil_div(text_shape(checkpoint, given, on_cpu)[0], 2)
    samples, length = _TEXT_SHAPES[on_cpu]
    length = min(length, text_config(checkpoint.config).get("max_position_embeddings") or length)
    shape = {"samples": given.samples or samples, "sequence_length": given.sequence_length or length}
    return given.model_copy(update=shape), shape["samples"]


def settle(checkpoint: Checkpoint, base: Preset, options: FitOptions, machine: Machine) -> FitOptions:
    """Choose how to measure. The effort `auto` takes the best way that the machine can afford."""
    options = options.in_container(base.container)
    if options.weights_only:
        return options
    options = options.model_copy(update={"has_images": _has_images(checkpoint, base, machine)})
    method, machine = options.chosen_method(model_runs=True), machine.idle()
    if method == AUTO:
        method = _auto_method(checkpoint, base, machine, "linear")
        is_costly = method != _auto_method(checkpoint, base, machine, "linear", "lm_head", "embedding")
        options = options.model_copy(update={"plain_ends": is_costly})
    unrun = options.model_copy(update={"weights_only": True, "method": options.method or AUTO})
    if not _has_kl(checkpoint, machine):
        return unrun
    ways = [options.model_copy(update={"measured_method": method})]
    if options.effort != AUTO:
        return ways[0]
    if Rounding.of(ways[0], model_runs=True).solves:
        ways.append(options.model_copy(update={"measured_method": "imatrix"}))
    for way in ways if _has_room(checkpoint, machine) else ():
        if measuring_work(checkpoint, base, way, machine).elapsed_s(machine.speed()) <= MOST_MEASURING_S:
            return way
    return unrun


def _has_images(checkpoint: Checkpoint, base: Preset, machine: Machine) -> bool:
    """Whether the output has a vision tower, and the first records of the user's files have an image."""
    if not (takes_images(checkpoint) and (path := base.calibration_file)):
        return False
    if all(
        own.is_left_out for own in resolve(checkpoint, base, machine).entries if own.module.role == "vision"
    ):
        return False
    with suppress(InputError):  # measuring will report it
        return any(parse_document(record).images for record in islice(Files(path), FULLY_CHECKED))
    return False


def _auto_method(checkpoint: Checkpoint, base: Preset, machine: Machine, *roles: str) -> str:
    group = Group(select=roles, format=offer_of(base.container).usual_format)
    chosen = resolve(checkpoint, base.model_copy(update={"groups": (group,)}), machine).auto
    return chosen.method if chosen else UNCALIBRATED


def why_unrun(checkpoint: Checkpoint, machine: Machine) -> str:
    """The reason, if `settle` chose not to run the model."""
    if _has_kl(checkpoint, machine):
        limit = duration_text(MOST_MEASURING_S).removeprefix("about ")
        return f"Running it would take over {limit}" if _has_room(checkpoint, machine) else _NO_ROOM
    if needs_own_code(checkpoint) and not machine.trusts_code:
        return "Its own code is not trusted"
    return "It does not predict text from text alone"


def _has_kl(checkpoint: Checkpoint, machine: Machine) -> bool:
    if calibration_obstacle(checkpoint) or (needs_own_code(checkpoint) and not machine.trusts_code):
        return False
    return writes_text(checkpoint) and is_plain_text_model(checkpoint)


def _has_room(checkpoint: Checkpoint, machine: Machine) -> bool:
    """For the embedding, a batch, and a block or the head with the gradient of one of its matrices."""
    footprint = Footprint.of(checkpoint)
    largest = max(own[0].weight_count for own in fittable_module_sets(checkpoint, embeddings=True))
    size_bytes = footprint.embedding_bytes + BATCH_TOKENS * footprint.block_token_bytes
    size_bytes += max(footprint.block_bytes, 2 * largest) + 2 * largest
    return FRAGMENTATION * size_bytes <= machine.device_free_bytes


def measuring_work(
    checkpoint: Checkpoint, base: Preset, options: FitOptions, machine: Machine, with_cache: bool = False
) -> Work:
    """The work of a fit with these settled options. `with_cache`, it measures an FP8 KV cache too."""
    module_sets = fittable_module_sets(checkpoint, options.is_wide)
    if options.weights_only:
        tried = [(UNWEIGHTED_ROWS, tried_modules(own)) for own in module_sets]
    else:
        tried = [(tried_rows(own), own) for own in module_sets]
    trial = searching(2 * sum(rows * own[0].shape[1] * len(own) for rows, own in tried))
    trial += Work(operations=_TRIAL_OPERATIONS * sum(len(own) for _, own in tried))
    total = trial * len(options.scheme_names)
    if options.weights_only:
        return total

    run = _Run(checkpoint, base, options, machine)
    squaring = Work(memory_bytes=3 * run.workloads.footprint.dense_bytes * ceil_div(run.tokens, BATCH_TOKENS))
    total += CalibrationCost(checkpoint, run.settings, (), machine).sampling_work()
    total += run.forward * _PASSES + squaring + run.workloads.reading() * 3
    for module_set in run.solved:
        total += run.solving(module_set, SOLVED_ROWS, run.tokens) * len(tried_modules(module_set))
    if with_cache:
        total += run.forward * 1.5 + run.workloads.reading()
    if any(own[0].role == "moe.routed" for own in module_sets):  # whose best plans are nearly always run
        total += reranking_work(checkpoint, base, options, machine, _USUAL_PLANS)
    return total


def reranking_work(
    checkpoint: Checkpoint, base: Preset, options: FitOptions, machine: Machine, plans: int
) -> Work:
    """Half of the text rounds the weights, and the other half goes through the original and each plan."""
    run = _Run(checkpoint, base, options, machine)
    total = run.forward * (1 + plans / 2) + run.workloads.reading()
    for own in run.solved:  # the plans agree on most modules
        total += run.solving(own, own[0].shape[0], run.tokens // 2) * (2 * len(own))
    return total


class _Run:
    """One pass over the text that is measured on."""

    def __init__(self, checkpoint: Checkpoint, base: Preset, options: FitOptions, machine: Machine) -> None:
        rounding, on_cpu = Rounding.of(options, model_runs=True), not machine.gpu
        self.settings, rows = measured_text(checkpoint, base, rounding, on_cpu)
        length = text_shape(checkpoint, self.settings, on_cpu)[1]
        workloads, tokens = self.workloads, self.tokens = Workloads(checkpoint, machine), rows * length
        self.forward = workloads.forward(tokens, length, BATCH_TOKENS)
        self.forward += workloads.moving_states(tokens) + workloads.head(tokens)
        self.solved = [own for own in fittable_module_sets(checkpoint) if rounding.solves]

    def solving(self, module_set: ModuleSet, rows: int, tokens: int) -> Work:
        """GPTQ on so many rows of one of the modules."""
        columns, share = module_set[0].shape[1], self.workloads.active(module_set) / len(module_set)
        return Work(
            flops=share * tokens * columns**2,
            fp32_flops=columns**3 / 3 + 3 * rows * columns**2,
            operations=100 + columns,
        )
