"""Where AWQ may fold its scales.

AWQ enlarges some input columns of a module and shrinks the same channels of whatever produces that input.
The model's function is kept only if every reader of those channels is enlarged too, in the group or not.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.module import Module
from mqtui.checkpoint.roles import text_config
from mqtui.errors import Problem
from mqtui.plan.transforms import TransformPlan
from mqtui.runtimes.serving.architecture import size_in
from mqtui.text import names_text

PairKind = Literal["attention norm", "value", "feed-forward norm", "up"]

_BLOCK = re.compile(r".*?\.\d+\.")
_ATTENTION_NORMS = ("input_layernorm", "attn_norm", "attention_norm")
_FEED_FORWARD_NORMS = ("pre_feedforward_layernorm", "ffn_norm", "post_attention_layernorm")
# These read what the projections before them produce, not the block's norm.
_INNER_LEAVES = re.compile(r"(o|out|down|[a-z]+_b|o_a)_proj|dense|dense_4h_to_h|w2|fc2|wo(_[ab])?|w(q|kv)_b")
_UP_BEFORE = {"down_proj": "up_proj", "w2": "w3"}


@dataclass(frozen=True)
class Pair:
    kind: PairKind
    producer: Module
    """A norm or a linear module. Its output channels, bias included, are divided by the scales."""
    consumers: tuple[Module, ...]
    """Their input columns are multiplied by the scales."""
    kv_heads: int = 1
    """With grouped-query attention, all the query heads that read one of these share its scales."""

    @property
    def members(self) -> tuple[Module, ...]:
        return self.producer, *self.consumers

    @property
    def tensors(self) -> list[str]:
        bias = [f"{self.producer.name}.bias"] if "bias" in self.producer.tensors else []
        return [*(f"{module.name}.weight" for module in self.members), *bias]


@dataclass(frozen=True)
class AwqPlan(TransformPlan):
    pairs: tuple[Pair, ...] = ()


def plan_awq(
    checkpoint: Checkpoint, awq: Collection[str], quantized: Collection[str], decoded: Collection[str]
) -> AwqPlan:
    """The pairs for the modules named in `awq`, given all that the plan quantizes and decodes."""
    pairs, skipped = [], defaultdict(list)
    for pair in _pairs(checkpoint):
        if names := [module.name for module in pair.consumers if module.name in awq]:
            kept = [part for part in pair.members if part.name not in quantized and part.name not in decoded]
            if obstacle := _obstacle(checkpoint, pair, kept):
                skipped[obstacle[0]].append((names, obstacle[1]))
            else:
                pairs.append(pair)
    rescaled = dict.fromkeys(tensor for pair in pairs for tensor in pair.tensors)
    changed = tuple(tensor for tensor in rescaled if tensor.removesuffix(".weight") not in quantized)
    problems = []
    if changed:
        message = f"AWQ folds its scales into {names_text(changed)}."
        problems.append(Problem("note", message, code="awq-folds"))
    unpaired = set(awq) - {module.name for pair in pairs for module in pair.consumers}
    for reason, cases in skipped.items():
        names = [name for names, _ in cases for name in names]
        unpaired -= set(names)
        culprits = names_text(culprit for _, culprit in cases)
        message = f"AWQ skips {names_text(names)}: it would have to rescale {culprits}, {reason}."
        problems.append(
            Problem("warning", f"{message} They are rounded without it.", code="awq-skips", module=names[0])
        )
    if names := [name for name in checkpoint.selectable if name in unpaired]:
        message = f"AWQ has nothing to fold into before {names_text(names)}. They are rounded without it."
        problems.append(Problem("note", message, code="awq-unpaired", module=names[0]))
    return AwqPlan(changed, tuple(problems), tuple(pairs))


def _obstacle(checkpoint: Checkpoint, pair: Pair, kept: list[Module]) -> tuple[str, str] | None:
    """Why a pair cannot be rescaled, and the module at fault."""
    for module in kept:
        if module.scheme:
            return "which is already quantized", module.name
        if module.slice or module.is_stacked:
            return "which stays in a stacked tensor of experts", module.name
    attention = pair.producer.name.rpartition(".")[0]
    if pair.kind == "value" and f"{attention}.v_scale" in checkpoint.tensors:
        return "whose output has a stored KV-cache scale", pair.producer.name
    return None


def _pairs(checkpoint: Checkpoint) -> Iterator[Pair]:
    blocks: dict[str, dict[str, Module]] = defaultdict(dict)
    for module in checkpoint.selectable.values():
        if (block := _BLOCK.match(module.name)) and not module.place.mtp:
            blocks[block[0]][module.name[block.end() :]] = module
    for modules in blocks.values():
        if any(module.role == "attention" for module in modules.values()):
            yield from _block_pairs(modules, text_config(checkpoint.config))


def _block_pairs(modules: dict[str, Module], config: dict[str, object]) -> Iterator[Pair]:
    """`modules` is one decoder block, by names relative to it."""
    attention = {name.partition(".")[0] for name, module in modules.items() if module.role == "attention"}
    first, second = (
        next((modules[name] for name in names if name in modules), None)
        for names in (_ATTENTION_NORMS, _FEED_FORWARD_NORMS)
    )
    if "post_feedforward_layernorm" in modules and "pre_feedforward_layernorm" not in modules:
        second = None  # this block normalizes outputs, not inputs
    readers: dict[bool, list[Module]] = {True: [], False: []}
    for name, module in modules.items():
        is_matrix = len(module.shape) == 2 or module.is_stacked
        if is_matrix and module.kind != "conv1d" and not _INNER_LEAVES.fullmatch(name.rpartition(".")[2]):
            # With one norm, attention and the feed-forward run side by side on its output.
            readers[name.partition(".")[0] in attention or second is None].append(module)
    if first:
        yield Pair("attention norm", first, _of_width(readers[True], first))
    if second:
        yield Pair("feed-forward norm", second, _of_width(readers[False], second))

    kv_heads = size_in(config, "num_key_value_heads") or 1
    for name, module in modules.items():
        parent, _, leaf = name.rpartition(".")
        if (
            leaf == "o_proj"
            and (value := modules.get(f"{parent}.v_proj"))
            and f"{parent}.v_norm" not in modules
            and module.kind == value.kind == "linear"
        ):
            if module.shape[1] % value.shape[0] == 0 and value.shape[0] % kv_heads == 0:
                yield Pair("value", value, (module,), kv_heads)
        # A clamp between the two projections does not commute with scaling.
        elif (up := modules.get(f"{parent}.{_UP_BEFORE.get(leaf)}")) and not config.get("swiglu_limit"):
            is_gated = modules.keys() & {f"{parent}.gate_proj", f"{parent}.w1"}
            if is_gated and not (up.slice and "bias" in up.tensors):
                yield Pair("up", up, (module,))


def _of_width(readers: list[Module], norm: Module) -> tuple[Module, ...]:
    return tuple(module for module in readers if module.is_stacked or module.shape[1:] == norm.shape)
