"""Which stored tensors fill which of a model's parameters, by transformers' own renames and conversions."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from mqtui.checkpoint.module import Module
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.experts import PROJECTIONS, STACKED_PARAMETERS, Experts
from mqtui.errors import JobError
from mqtui.formats.layouts import QUANTIZATION_PARAMETERS
from mqtui.formats.tensors import DENSE
from mqtui.text import names_text, natural_key

_EXPERT_LEAF = re.compile(r"(?<=\.experts\.)(\d+)\.(\w+)(?=\.(weight|bias)$)")
# Tensors that no parameter takes: KV-cache scales, buffers that old versions of transformers saved, and
# what is left of BERT's pre-training.
_SPARE = re.compile(
    r"\.([qkv]_(scale|zero_point)|rotary_emb\.inv_freq|position_ids|attn\.(masked_)?bias)$"
    r"|(^|\.)(pooler\.dense|cls\.seq_relationship)\."
)


@dataclass(frozen=True)
class SourceTensor:
    """A tensor under the name it would have in an unquantized checkpoint."""

    key: str
    module: Module
    read: Callable[[], Tensor]


@dataclass(frozen=True)
class Binding:
    sources: tuple[SourceTensor, ...]
    targets: tuple[str, ...]
    """Names in the model's state dict."""
    convert: Callable[[list[Tensor]], list[Tensor]] | None = None
    """None where one source is one target, unchanged."""

    def read(self) -> Iterator[tuple[str, Tensor]]:
        tensors = [source.read() for source in self.sources]
        return zip(self.targets, self.convert(tensors) if self.convert else tensors, strict=True)


class NameMapping:
    """Translates a checkpoint's tensor names to one model's."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._state = model.state_dict()
        transforms = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in transforms if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in transforms if isinstance(rule, WeightConverter)]
        self._stacked = {
            f"{name}.{leaf}": module
            for name, module in model.named_modules()
            if isinstance(module, Experts)
            for leaf in STACKED_PARAMETERS
        }
        self._known = self._state | dict.fromkeys(self._stacked, True)

    def translate(self, key: str) -> tuple[str | None, str | None]:
        """The parameter that a tensor goes to, if any, and the pattern of the converter on its way."""
        # transformers' converters would stack the experts that we keep apart.
        converters = [] if _EXPERT_LEAF.search(key) else self._converters
        prefix = self._model.base_model_prefix
        for renamings, conversions in ((self._renamings, converters), ([], [])):
            name, pattern = rename_source_key(key, renamings, conversions)
            name = _EXPERT_LEAF.sub(lambda found: f"{found[1]}.{PROJECTIONS.get(found[2], found[2])}", name)
            name, _ = rename_source_key(name, [], [], prefix, self._known)
            if name in self._known:
                return name, pattern
        return None, None

    def bind(self, reader: Reader) -> list[Binding]:
        """Bind every parameter, or raise. Tied parameters may be left to `all_tied_weights_keys`."""
        found: dict[str, list[tuple[SourceTensor, str | None]]] = defaultdict(list)
        checkpoint, unexpected = reader.checkpoint, []
        for stored in sorted(
            _stored_tensors(reader, self._model.dtype), key=lambda own: natural_key(own.key)
        ):
            name, pattern = self.translate(stored.key)
            if name and (pattern or name not in found):
                found[name].append((stored, pattern))
            elif not self._is_spare(stored):
                unexpected.append(stored.key)
        bindings = [self._binding(name, sources) for name, sources in found.items()]
        bound = {target for binding in bindings for target in binding.targets}
        tied = {target for target, source in self._model.all_tied_weights_keys.items() if source in bound}
        missing = sorted(self._state.keys() - bound - tied, key=natural_key)
        faults = [f"it lacks {names_text(missing)}"] if missing else []
        faults += [f"the model has no place for {names_text(unexpected)}"] if unexpected else []
        if faults:
            cause = f"{checkpoint.name} does not fit {type(self._model).__name__}: {'; '.join(faults)}."
            raise misfit(cause, checkpoint.name)
        return bindings

    def _is_spare(self, stored: SourceTensor) -> bool:
        """Whether the model is the same without it. AutoGPTQ gives every module a bias, if only of zeros."""
        ignored = self._model._keys_to_ignore_on_load_unexpected or ()
        if stored.module.place.mtp or any(re.search(pattern, stored.key) for pattern in (_SPARE, *ignored)):
            return True
        return stored.key.endswith(".bias") and bool(stored.module.scheme) and not stored.read().any()

    def _binding(self, name: str, found: list[tuple[SourceTensor, str | None]]) -> Binding:
        sources, patterns = zip(*found, strict=True)
        if name in self._stacked:
            stacked, (parent, _, leaf) = self._stacked[name], name.rpartition(".")
            targets = tuple(f"{parent}.{part}" for part in stacked.split_names(leaf))
            return Binding(sources, targets, lambda tensors: stacked.split(leaf, tensors[0]))
        if patterns[0] is None:
            return Binding(sources, (name,))
        converter = next(rule for rule in self._converters if patterns[0] in rule.source_patterns)
        targets = tuple(
            name.replace(converter.target_patterns[0], target) for target in converter.target_patterns
        )

        def convert(tensors: list[Tensor]) -> list[Tensor]:
            fresh: Any = deepcopy(converter)
            for source, pattern, tensor in zip(sources, patterns, tensors, strict=True):
                fresh.add_tensor(name, source.key, pattern, tensor)
            results = fresh.convert(name, model=self._model, config=self._model.config)
            return [part[0] if isinstance(part, list) else part for part in map(results.__getitem__, targets)]

        return Binding(sources, targets, convert)


def misfit(cause: str, where: str) -> JobError:
    remedy = "Check that its config.json belongs to its weights."
    return JobError(cause, remedy, code="tensors-do-not-fit-model", where=where)


def _stored_tensors(reader: Reader, model_dtype: torch.dtype) -> Iterator[SourceTensor]:
    seen = set()
    for module in reader.checkpoint.selectable.values():
        if module.tied:
            continue
        decoded = module.slice is not None or module.layout != DENSE
        if decoded:
            dtype = model_dtype if module.kind == "embedding" else None  # in FP32 it would take gigabytes
            yield SourceTensor(f"{module.name}.weight", module, partial(reader.weight, module, None, dtype))
        for parameter, tensor in module.tensors.items():
            # The slices of a stacked tensor all list its bias.
            if not (decoded and parameter in QUANTIZATION_PARAMETERS) and tensor.name not in seen:
                seen.add(tensor.name)
                yield SourceTensor(tensor.name, module, partial(reader.tensor, tensor.name))
