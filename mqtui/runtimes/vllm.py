"""vLLM: the names that it looks up, the layers that it fuses, and what it loaded and computed."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from packaging.version import Version

from mqtui.checkpoint.matching import FILE_ORDER, Matching
from mqtui.checkpoint.renames import UNNAMED_LAYERS, VLLM_RENAMES, vllm_names
from mqtui.checkpoint.roles import text_config
from mqtui.containers.compressed_tensors.inventory import Inventory
from mqtui.containers.container import WeightSet
from mqtui.formats.format import PACKED
from mqtui.formats.schemes import Scheme
from mqtui.runtimes import common
from mqtui.runtimes.evidence import NOT_TRIED, Evidence, short_name, split_layer
from mqtui.runtimes.gpus import GENERATIONS
from mqtui.runtimes.runtime import Finding, Runtime, Status, finding_for, quantized
from mqtui.runtimes.serving.dtypes import runs_in_fp32
from mqtui.runtimes.serving.kernels import WEIGHTS_EXPERT_INPUTS
from mqtui.runtimes.vllm_draft import check_draft

EVIDENCE = Evidence("vllm")

_KIMI_FUSED = [f"self_attn.{part}_proj" for part in ("q", "k", "v", "b", "f_a")]
"""The projections that vLLM's class for Kimi Linear fuses, according to its source."""

_FIRST_FP8_GPU = 8.9
_OLDEST_VERSION = "0.11.0"


class _ExpertLimit(NamedTuple):
    applies: Callable[[Scheme], bool]
    hidden: int
    width: int
    """The hidden size and an expert's intermediate size must be multiples of these two numbers."""
    status: Status = "refuses"
    gpus: tuple[float, ...] | None = None

    def is_broken_by(self, shape: tuple[int, ...], hidden: object, ranks: int) -> bool:
        return any(size % (self.hidden if size == hidden else self.width * ranks) for size in shape)


_EXPERT_LIMITS = (
    _ExpertLimit(lambda scheme: scheme.storage == PACKED and not scheme.group_size, 128, 1),
    _ExpertLimit(lambda scheme: scheme.scale_type == "e8m0" and scheme.bits == 4, 128, 128, gpus=(10.0,)),
    _ExpertLimit(lambda scheme: scheme.input_scale_name == "input_global_scale", 1, 64, gpus=(10.0, 12.0)),
    _ExpertLimit(lambda scheme: scheme.has_global_scale, 64, 1, "unknown"),
    _ExpertLimit(lambda _: True, 32, 32, "unknown"),  # no other sizes were tried
)


def _model(inventory: Inventory) -> Iterator[Finding]:
    if inventory.matching.declared.sparse_targets:
        yield Finding("refuses", "it no longer supports sparsity", "Remove sparsity_config from config.json")
    family = EVIDENCE.families.get(inventory.model_type)
    if not family or family.architecture != inventory.architecture:
        model = inventory.architecture or "a model that names no architecture"
        yield Finding("unknown", f"{model} has not been tested in it", "Verify the output with your own vLLM")
    elif family.lacks:
        yield Finding("refuses", f"it does not implement {family.architecture}", "Use another runtime")
    else:
        reason = f"even unquantized, {family.architecture} did not load"
        yield from EVIDENCE.findings(family.control, reason, "Use another GPU")


def check_family_is_known(inventory: Inventory) -> Iterator[Finding]:
    """A server whose model classes were not run is unlikely to support a family that vLLM does not."""
    if inventory.model_type and not EVIDENCE.implemented(inventory.model_type):
        reason = f"no server was seen to load the family {inventory.model_type!r}"
        yield Finding("unknown", reason, "See the runtime's own list of models")


def _config(inventory: Inventory) -> Iterator[Finding]:
    declared = inventory.matching.declared
    yield from common.cache_scheme(inventory, ("tensor", "attn_head"))
    if declared.kv_cache and text_config(inventory.config).get("num_kv_shared_layers"):
        reason = "a tiny model whose layers share their keys did not load with an FP8 KV cache"
        yield Finding("unknown", reason, "Try it, or remove kv_cache")
    if declared.kv_cache and (family := EVIDENCE.implemented(inventory.model_type)):
        outcomes = family.kv_cache or NOT_TRIED * len(GENERATIONS)
        for finding in EVIDENCE.findings(
            outcomes, "this family fails with an FP8 KV cache", "Remove kv_cache"
        ):
            if finding.status == "unknown":
                names = " or ".join(GENERATIONS[gpu] for gpu in reversed(finding.gpus or ()))
                reason = f"an FP8 KV cache is not tested {f'on {names}' if names else 'in this family'}"
                finding = finding._replace(reason=reason, remedy="Try it, or remove kv_cache")
            yield finding


def _names(inventory: Inventory) -> Iterator[Finding]:
    if inventory.model_type not in VLLM_RENAMES:
        return
    own = {weights.name: vllm_names(weights.name, inventory.config)[-1] for weights, _ in inventory.quantized}
    matching = Matching(inventory.matching.declared, dict.fromkeys(own.values(), "linear"), model_type=None)
    renamed = (weights for weights, _ in inventory.quantized if own[weights.name] != weights.name)
    missed = [weights for weights in renamed if not matching.winner(own[weights.name], FILE_ORDER)]
    if missed:
        reason = f"are renamed, as in {own[missed[0].name]}, and no target has that name"
        yield from finding_for(missed, "refuses", reason, "Write the checkpoint again with this mqtui")


def _classes(inventory: Inventory) -> Iterator[Finding]:
    if inventory.model_type not in UNNAMED_LAYERS:
        return
    ending, class_name = UNNAMED_LAYERS[inventory.model_type]
    matching = Matching(inventory.matching.declared, {class_name: "linear"}, model_type=None)
    hit = matching.winner(class_name, FILE_ORDER)
    unnamed = [weights for weights in inventory.weights if weights.name.endswith(ending)]
    if any(weights.scheme != (hit and hit.group.scheme) for weights in unnamed):
        reason = f"have no name in it, so all take the scheme of the first target that matches {class_name}"
        yield from finding_for(
            unnamed, "refuses", reason, "Give them one scheme, or leave them all unquantized"
        )


def _fused_layers(inventory: Inventory) -> Iterator[Finding]:
    family = EVIDENCE.families.get(inventory.model_type)

    def joined(weights: WeightSet) -> list[WeightSet]:
        """The modules that vLLM fused with these in the family's tiny model, in their usual order."""
        usual = inventory.usual_siblings(weights)
        own_name = short_name(weights.module)
        names = family.fused.get(own_name) if family else None
        if names is None and inventory.model_type == "kimi_linear" and own_name in _KIMI_FUSED:
            names = _KIMI_FUSED
        if names is None or weights.is_routed:
            return usual
        layer = split_layer(weights.name)[0]
        found = (inventory.by_name.get(layer + name.removeprefix("vision:")) for name in names)
        order = [sibling.name for sibling in usual]
        return sorted(filter(None, found), key=lambda sibling: [*order, sibling.name].index(sibling.name))

    siblings = {weights.name: joined(weights) for weights in inventory.weights}

    def has_own_global_scale(weights: WeightSet, scheme: Scheme) -> bool:
        return (
            scheme.has_global_scale
            and len(siblings[weights.name]) > len(inventory.usual_siblings(weights)) > 0
        )

    yield from common.fused_layers(inventory, lambda weights: siblings[weights.name])
    yield from finding_for(
        quantized(inventory, has_own_global_scale),
        "loads wrong",
        "are fused in this family, and would all be decoded by the largest of their global scales",
        "Use W4A16 or MXFP4A16 for them",
    )


def _zero_points(inventory: Inventory) -> Iterator[Finding]:
    """Zero points are packed into words along the rows, and the kernels accept only whole words."""
    partial, straddling = [], []
    for weights, scheme in inventory.quantized:
        if scheme.symmetric or weights.is_routed or weights.module.kind == "embedding":
            continue
        fused_rows = sum(part.module.shape[0] for part in inventory.usual_siblings(weights) or [weights])
        if fused_rows % scheme.word_width:
            partial.append(weights)
        elif weights.module.shape[0] % (scheme.word_width * inventory.ranks):
            straddling.append(weights)
    remedy = "Use a symmetric scheme, such as W4A16, for them"
    yield from finding_for(
        partial, "refuses", "have zero points, and rows that do not fill their packed words", remedy
    )
    reason = "have zero points, which may be misplaced when fused or split within a packed word"
    yield from finding_for(straddling, "unknown", reason, remedy)


def _has_partial_blocks(weights: WeightSet, scheme: Scheme) -> bool:
    return any(size % side for size, side in zip(weights.module.shape, scheme.block or (), strict=False))


def _shapes(inventory: Inventory) -> Iterator[Finding]:
    """Check sizes, which the tables cannot do because every width in their models is a multiple of 128."""
    # Without FP8 instructions, vLLM uses the Humming kernels, which accept only whole blocks.
    yield from finding_for(
        quantized(inventory, _has_partial_blocks),
        "refuses",
        "end in a partial block",
        "Use FP8_DYNAMIC for them",
        common.older_than(_FIRST_FP8_GPU),
    )
    hidden = text_config(inventory.config).get("hidden_size")
    experts = [(weights, scheme) for weights, scheme in inventory.quantized if weights.is_split_expert]
    for limit in _EXPERT_LIMITS:
        limited = (weights for weights, scheme in experts if limit.applies(scheme))
        yield from finding_for(
            (own for own in limited if limit.is_broken_by(own.module.shape, hidden, inventory.ranks)),
            limit.status,
            f"are experts whose kernel needs a hidden size that is a multiple of {limit.hidden} and a width "
            f"that is a multiple of {limit.width * inventory.ranks}",
            "Use W4A16 in groups, or FP8_DYNAMIC, for them",
            limit.gpus,
        )


def _lacks_triton_kernel(scheme: Scheme) -> bool:
    """For experts, it needs 4 or 8 bits in groups, and static activations beside a scale per tensor."""
    if scheme.storage == PACKED:
        return scheme.bits not in (4, 8) or not scheme.group_size
    return scheme.strategy == "tensor" and not scheme.input_scale_name


def _kernels(inventory: Inventory) -> Iterator[Finding]:
    """What the tables miss: the kernels that a dtype, the printed command or FlashInfer would bring."""
    if gpus := tuple(gpu for gpu in GENERATIONS if runs_in_fp32(inventory.model_type, gpu)):
        reason = "this family runs in FP32, in which the quantized kernels are untested"
        yield Finding("unknown", reason, "Use Ampere or newer", gpus=gpus)
    experts = [(weights, scheme) for weights, scheme in inventory.quantized if weights.is_routed]
    if inventory.model_type in WEIGHTS_EXPERT_INPUTS:
        yield from finding_for(
            (weights for weights, scheme in experts if _lacks_triton_kernel(scheme)),
            "refuses",
            "are computed right only by Triton's kernel, which does not take this scheme",
            "Use W4A16 or W8A16 for them",
        )
    yield from finding_for(
        (own for own, scheme in experts if scheme.format == "mxfp4" and not scheme.activations),
        "unknown",
        "get quantized activations, though their scheme has none",
        "Use NVFP4A16 for them",
        (10.0,),
    )


def _min_version(inventory: Inventory) -> str:
    """According to the source of 0.11.0, 0.16.0, 0.20.2, 0.25.1 and 0.30.0. One in between may do."""
    needs = {_first_version(weights, scheme) for weights, scheme in inventory.quantized}
    needs.add("0.16.0" if inventory.matching.declared.kv_cache else _OLDEST_VERSION)  # 0.11 ignores it
    return max(needs, key=Version)


def _first_version(weights: WeightSet, scheme: Scheme) -> str:
    is_packed = scheme.storage == PACKED
    is_odd = is_packed and scheme.bits not in (4, 8)
    is_unusual_expert = weights.is_routed and (scheme.scale_type or not scheme.symmetric)
    if scheme.scale_type == "e8m0" or is_unusual_expert:  # no older release was examined for these
        return EVIDENCE.version()
    if (is_odd and weights.is_routed) or (is_packed and scheme.activations):
        return "0.30.0"
    # Before Humming, packed weights had only Marlin's group sizes and widths.
    suits_marlin = scheme.group_size in (None, 32, 64, 128) and weights.module.shape[-1] % 128 == 0
    if is_odd or weights.module.kind == "embedding" or (is_packed and not suits_marlin):
        return "0.25.1"
    if weights.module.role == "lm_head":
        return "0.20.2"
    return "0.16.0" if weights.is_routed else _OLDEST_VERSION


VLLM = Runtime(
    "vllm",
    EVIDENCE.version,
    basis="tried",
    priority=FILE_ORDER,
    gpus=tuple(GENERATIONS),
    model_checks=(_model,),
    quantization_checks=(
        _config,
        _names,
        _classes,
        _fused_layers,
        _zero_points,
        _shapes,
        _kernels,
        EVIDENCE.check,
    ),
    is_computed=EVIDENCE.is_computed,
    min_version=_min_version,
    computes_signed_scales=True,
    draft_check=partial(check_draft, EVIDENCE),
)
