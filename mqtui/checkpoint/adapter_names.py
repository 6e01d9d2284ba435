"""Find the stored tensor that an adapter means.

PEFT uses the names of a loaded model. In many families these differ from the checkpoint's, and from one
version of transformers to the next.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import cache

from mqtui.checkpoint.renames import WRAPPERS, runtime_names
from mqtui.checkpoint.roles import without_expert

_WRAPPERS = WRAPPERS | {"llm", "text_model"}
_EXPERT = re.compile(r"\.experts\.\d+\.")
# Both names are rewritten by each row in turn. A pattern matches whole parts of a dotted name.
_SYNONYMS = [
    (re.compile(rf"(?<![^.])(?:{spellings})(?![^.])"), usual)
    for spellings, usual in (
        (r"block_sparse_moe|feed_forward|ffn|moe", "mlp"),
        (r"attn\.attention|attention|attn|self_attn\.forget_gate", "self_attn"),
        (r"self_attn\.(dense|out_proj)", "self_attn.o_proj"),
        (r"q_gate_proj", "q_proj"),
        (r"(compressor\.)*indexer(\.(compressor|scorer))?", "indexer"),
        (r"router(\.(layer|linear|gate))?", "gate"),
        (r"shared?_(experts?|mlp)", "shared_experts"),
        (r"input_linear|experts\.fc1", "experts.gate_up_proj"),
        (r"output_linear|experts\.fc2", "experts.down_proj"),
        (r"w1|g_proj|linear_gate", "gate_proj"),
        (r"w3", "up_proj"),
        (r"w2", "down_proj"),
        (r"dense_h_to_4h", "fc1"),
        (r"dense_4h_to_h", "fc2"),
        (r"W_down", "mlp.fc1"),
        (r"W_up", "mlp.fc2"),
        (r"(vision_tower|visual|visual_tokenizer\.vit|vit)(\.encoder)?", "vision_tower"),
        (r"vision_embedder|embed_vision\.multimodal_embedder", "embed_vision"),
        (r"mlp_AR|vision_projector", "projector"),
        (r"word_embeddings|tok_embeddings|wte|^embeddings$", "embed_tokens"),
    )
]


def _unwrapped(name: str) -> str:
    """Without the wrapper modules, and without `.weight`, which stacked experts lose."""
    parts = [part for part in name.removesuffix(".weight").split(".") if part not in _WRAPPERS]
    return ".".join(parts[:1] + [part for part in parts[1:] if part != "vision_model"])


def _respelled(name: str) -> str:
    name = _unwrapped(name)
    for pattern, usual in _SYNONYMS:
        name = pattern.sub(usual, name)
    return name


class StoredNames:
    def __init__(self, names: Collection[str], model_type: str) -> None:
        self._names, self._model_type = names, model_type
        self._index = cache(self._indexed)
        self._find_first = cache(self._search)

    def find(self, name: str) -> str | None:
        """The one stored name that is the same, or else the same but for wrappers, or for synonyms too."""
        if name in self._names:
            return name
        found = self._find_first(without_expert(name))
        if found and (expert := _EXPERT.search(name)):
            found = _EXPERT.sub(expert[0], found)
        return found if found in self._names else None

    def _search(self, name: str) -> str | None:
        for simplify in (_unwrapped, _respelled):
            if found := self._index(simplify).get(simplify(name)):
                return min(found) if len(found) == 1 else None
        return None

    def _indexed(self, simplify: Callable[[str], str]) -> dict[str, set[str]]:
        """Expert 0 stands for all the experts of its layer."""
        index = defaultdict(set)
        for name in set(map(without_expert, self._names)):
            for alias in (name, *runtime_names(name, self._model_type)):
                index[simplify(alias)].add(name)
        return index
