"""Which transformers tensors each tensor of a GGUF file holds, and how they differ there."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from mqtui.checkpoint.gguf.families import Row, unsupported
from mqtui.checkpoint.gguf.settings import MAX_COUNT, Settings

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_ALWAYS_F32 = ("FFN_GATE_INP", "FFN_GATE_INP_SHEXP")


class Order(NamedTuple):
    """A permutation: after the first `kept`, the entries form a 4-D array whose middle axes trade places."""

    kept: int
    shape: tuple[int, int, int, int]

    def indices(self) -> NDArray[np.int64]:
        """`in_file = in_transformers[order.indices()]`, and the way back is through `order.inverse`."""
        import numpy as np

        moved = np.arange(np.prod(self.shape)).reshape(self.shape).swapaxes(1, 2).ravel()
        return np.concatenate([np.arange(self.kept), self.kept + moved])

    @property
    def inverse(self) -> Order:
        outer, first, second, inner = self.shape
        return Order(self.kept, (outer, second, first, inner))


class GgufTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """In torch's order. Experts come first, and an axis of length 1 is dropped."""
    source: str
    """The transformers tensor, with `#` for the expert's number."""
    source_shape: tuple[int, ...]
    experts: int
    """0 unless it is a stack of experts."""
    half: int | None
    """Which half of the source's rows it holds, if not all. No family that is read has such a tensor."""
    row_order: Order | None
    column_order: Order | None
    change: str
    is_matrix: bool
    """Whether it may have any type. The others are F32."""
    is_optional: bool

    @property
    def sources(self) -> list[str]:
        """The transformers tensors, which lie in it one after another."""
        return [self.source.replace("#", str(expert)) for expert in range(self.experts or 1)]


def changed(change: str, values: Any) -> Any:
    """A float32 torch tensor's values as the file holds them."""
    return values + 1 if change == "plus one" else -values.exp() if change == "minus exp" else values


def restored(change: str, values: Any) -> Any:
    """The inverse of `changed`."""
    return values - 1 if change == "plus one" else (-values).log() if change == "minus exp" else values


def gguf_tensors(settings: Settings) -> dict[str, GgufTensor]:
    """Every tensor that the model's file may have, by its name there, but for the rotary tables."""
    tensors = (_tensor(settings, row, layer) for row, layer in _rows(settings))
    return {tensor.name: tensor for tensor in tensors}


def _rows(settings: Settings) -> Iterator[tuple[Row, int | None]]:
    family = settings.family
    yield Row("TOKEN_EMBD", EMBEDDING, "vocabulary hidden"), None
    linear = (*family.linear_attention, *(row for row in family.layer if "self_attn" not in row.source))
    for layer, kind in enumerate(settings.layer_types):
        for row in linear if kind == "linear_attention" else family.layer:
            yield row._replace(source=f"model.layers.{layer}.{row.source}"), layer
    yield Row("OUTPUT_NORM", "model.norm.weight", "hidden", change=family.norm_change), None
    yield Row("OUTPUT", HEAD, "vocabulary hidden", is_optional=True), None


def _size(settings: Settings, axis: str) -> int:
    count = settings.count
    match axis:
        case "one":
            return 1
        case "queries" | "gated_queries":
            return count("num_attention_heads") * count("head_dim") * (1 if axis == "queries" else 2)
        case "keys":
            return count("num_key_value_heads") * count("head_dim")
        case "qkv":
            return _size(settings, "queries") + 2 * _size(settings, "keys")
        case "mlp" | "gate_and_up":
            width = count(settings.family.keys.get("feed_forward_length", "intermediate_size"))
            return width if axis == "mlp" else 2 * width
        case "values":
            return count("linear_num_value_heads") * count("linear_value_head_dim")
        case "channels":
            return 2 * count("linear_num_key_heads") * count("linear_key_head_dim") + _size(
                settings, "values"
            )
    return count(_SETTINGS[axis])


_SETTINGS = {
    "vocabulary": "vocab_size",
    "hidden": "hidden_size",
    "head": "head_dim",
    "experts": "num_experts",
    "expert": "moe_intermediate_size",
    "shared": "shared_expert_intermediate_size",
    "value_heads": "linear_num_value_heads",
    "value_head": "linear_value_head_dim",
    "kernel": "linear_conv_kernel_dim",
}


def _order(settings: Settings, kind: str, axis: str) -> Order | None:
    size = _size(settings, axis)
    if kind == "rotary":  # llama.cpp rotates neighbours where transformers rotates a head's two halves
        if (head := settings.count("head_dim")) % 2:
            raise unsupported("head_dim", head)
        return Order(0, (size // head, 2, head // 2, 1))
    # transformers has all the value heads of one key head together; llama.cpp has one of each in turn.
    key_heads, value_heads = settings.count("linear_num_key_heads"), settings.count("linear_num_value_heads")
    if value_heads % key_heads:
        raise unsupported("linear_num_value_heads", value_heads)
    moved = _size(settings, "values") if axis == "channels" else size
    shape = (1, key_heads, value_heads // key_heads, moved // value_heads)
    return Order(size - moved, shape) if value_heads > key_heads else None


def _tensor(settings: Settings, row: Row, layer: int | None) -> GgufTensor:
    from gguf import MODEL_TENSOR, TENSOR_NAMES  # brings NumPy with it

    suffix = ".weight" if row.source.endswith("weight") else ".bias" if row.source.endswith("bias") else ""
    axes = row.shape.split()
    source_shape = tuple(_size(settings, axis) for axis in axes)
    shape = tuple(size for axis, size in zip(axes, source_shape, strict=True) if axis != "one")
    shape = shape if row.half is None else (shape[0] // 2, *shape[1:])
    experts = settings.count("num_experts", MAX_COUNT) if "#" in row.source else 0
    moves_columns = row.order == "value columns"
    return GgufTensor(
        TENSOR_NAMES[MODEL_TENSOR[row.kind]].format(bid=layer) + suffix,
        (experts, *shape) if experts else shape,
        row.source,
        source_shape,
        experts,
        row.half,
        _order(settings, row.order, axes[0]) if row.order and not moves_columns else None,
        _order(settings, row.order, axes[1]) if moves_columns else None,
        row.change,
        len(axes) == 2 and row.kind not in _ALWAYS_F32,
        row.is_optional,
    )
