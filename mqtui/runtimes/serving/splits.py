"""What keeps a model from being split over tensor-parallel ranks, and what would work."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence

from mqtui.checkpoint.checkpoint import Checkpoint, module_sets_text
from mqtui.containers.container import WeightSet
from mqtui.errors import Problem
from mqtui.formats.format import PACKED
from mqtui.formats.schemes import GROUP_SIZES, Scheme
from mqtui.runtimes.serving.architecture import architecture
from mqtui.runtimes.serving.weights import Sharding, padded_vocabulary, partition_of
from mqtui.text import counted

MOST_SUGGESTED_RANKS = 64
_CANNOT_REPLICATE_KEY_HEADS = ("gpt_oss", "phi3")
"""vLLM's classes for these divide the key heads by the ranks, however few they are."""


def _indivisible_dimension(checkpoint: Checkpoint, ranks: int) -> str | None:
    """Name a dimension of the model that so many ranks do not divide, in any scheme."""
    model, family = architecture(checkpoint), checkpoint.model_type
    if model.heads and model.heads % ranks:
        return counted(model.heads, "attention head")
    for heads in set(model.key_heads.values()):
        if heads % ranks and (ranks % heads or family in _CANNOT_REPLICATE_KEY_HEADS):
            return counted(heads, "key-value head")
    if state := model.recurrence:
        if state.heads % ranks:
            return counted(state.heads, "recurrent head")
        if state.groups > 1 and state.groups % ranks:
            return counted(state.groups, "Mamba group")
    for module in model.samples:
        partition = partition_of(module, family)
        if partition == "vocabulary" and (rows := padded_vocabulary(module)) % ranks:
            return f"padded vocabulary of {rows:,}"
        if partition == "inputs" and module.role != "vision" and module.shape[-1] % ranks:
            return f"width of {module.shape[-1]:,} in {module.name.rpartition('.')[2]}"
    return None


def working_ranks(checkpoint: Checkpoint) -> list[int]:
    return [
        ranks for ranks in range(1, MOST_SUGGESTED_RANKS + 1) if not _indivisible_dimension(checkpoint, ranks)
    ]


def check_ranks(checkpoint: Checkpoint, ranks: int) -> Problem | None:
    if ranks == 1 or not (dimension := _indivisible_dimension(checkpoint, ranks)):
        return None
    working = working_ranks(checkpoint)
    position = bisect(working, ranks)
    nearest = working[max(0, position - 1) : position + 1]
    return Problem(
        "error",
        f"The model's {dimension} cannot be divided by tensor parallel size {ranks}.",
        f"Use {' or '.join(map(str, nearest))} GPUs.",
        code="ranks-do-not-divide",
        where="serve.gpus",
        options=("gpus",),
    )


def _partition_width(written: WeightSet, scheme: Scheme, sharding: Sharding) -> int | None:
    """Each rank's length of the partitioned dimension, if scales or packed words run along it."""
    module = written.module
    partition = sharding.partition(module)
    if partition is None or partition == "vocabulary" or len(module.shape) != 2:
        return None
    if partition == "inputs":
        return module.shape[1] // sharding.ranks
    if scheme.block:
        halves = 2 if module.name.endswith("gate_up_proj") else 1
        return round(module.shape[0] * sharding.share(module)) // halves
    return None


def check_schemes(written: Sequence[WeightSet], sharding: Sharding) -> Iterator[Problem]:
    if sharding.ranks == 1:
        return
    widths: dict[Scheme, set[int]] = defaultdict(set)
    offenders: dict[Scheme, list[tuple[WeightSet, int]]] = defaultdict(list)
    mixers = []
    for own in written:
        if not (scheme := own.scheme) or not sharding.is_loaded(own.module):
            continue
        if sharding.replicates_groups(own.module) and (
            scheme.block or scheme.group_size or scheme.storage == PACKED
        ):
            mixers.append(own)
        width = _partition_width(own, scheme, sharding)
        widths[scheme] |= {own.module.shape[-1], width or 0}
        if width and (width % scheme.block[1] if scheme.block else not scheme.divides(width)):
            offenders[scheme].append((own, width))
    for scheme, found in offenders.items():
        step = scheme.block[1] if scheme.block else max(scheme.group_width, scheme.word_width)
        unit = "blocks" if scheme.block else "groups" if step == scheme.group_width else "packed words"
        lengths = ", ".join(map(str, sorted({width for _, width in found})))
        cause = (
            f"On {sharding.ranks} GPUs each gets a width of {lengths}, which the {unit} of {step} in "
            f"{scheme.label} do not divide: {module_sets_text(own.modules for own, _ in found)}."
        )
        yield _uneven(cause, _remedy(scheme, widths[scheme]), found[0][0])
    if mixers:
        cause = (
            f"{module_sets_text(own.modules for own in mixers)} hold one Mamba group, which vLLM can give to "
            f"{sharding.ranks} GPUs only if it is neither packed nor scaled in groups."
        )
        yield _uneven(cause, "Use FP8_DYNAMIC or W8A8 for them, or one GPU.", mixers[0])


def _remedy(scheme: Scheme, widths: set[int]) -> str:
    sizes = [
        size for size in GROUP_SIZES if all(width % max(size, scheme.word_width) == 0 for width in widths)
    ]
    listed = " or ".join(map(str, sizes))
    if sizes and scheme.group_size and not scheme.scale_type:
        return f"Set group_size to {listed}, or use fewer GPUs."
    return (
        f"Use FP8_DYNAMIC{f', or W4A16 with group_size {listed},' if sizes else ''} for them, or fewer GPUs."
    )


def _uneven(cause: str, remedy: str, first: WeightSet) -> Problem:
    return Problem("error", cause, remedy, code="split-not-divided", module=first.module.name)
