"""What a source's GGUF file holds, whatever the preset. It is worked out once for each checkpoint."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any

from mqtui.checkpoint.checkpoint import Checkpoint, module_set_name, module_sets_text
from mqtui.checkpoint.gguf.families import MULTIMODAL, OTHER_CONTAINER
from mqtui.checkpoint.gguf.keys import ignored_window, model_keys
from mqtui.checkpoint.gguf.rotary import rotary_of
from mqtui.checkpoint.gguf.settings import Settings
from mqtui.checkpoint.gguf.tensors import EMBEDDING, HEAD, GgufTensor, gguf_tensors
from mqtui.checkpoint.gguf.vocabulary import Vocabulary, vocabulary
from mqtui.checkpoint.module import Module
from mqtui.containers.container import Slot
from mqtui.errors import InputError, Problem
from mqtui.formats.compressed_tensors import CACHE_PARAMETERS, STRAY_SCALES
from mqtui.text import excerpt, names_text

_EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")
_DROPPED = {"inv_freq", *CACHE_PARAMETERS, *STRAY_SCALES}
_TIED = "tie_word_embeddings"
_SAMPLE_BYTES = 1 << 16


class Contents:
    """If the model cannot be written, `problems` says why and `tensors` is empty."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.tensors: dict[str, list[GgufTensor]] = defaultdict(list)
        """In the file's order, under the transformers tensor that they hold."""
        self.keys: dict[str, Any] = {}
        self.tables: dict[str, list[float]] = {}
        self._refusals: tuple[Problem, ...] = ()
        try:
            self.settings = settings = Settings(checkpoint.config)
            self.keys, self.tables = model_keys(settings), rotary_of(settings).tables
            for tensor in gguf_tensors(settings).values():
                self.tensors[tensor.source].append(tensor)
        except InputError as error:
            self._refusals = tuple(error.problems)
        names = (own[0].name for own in checkpoint.module_sets if not own[0].place.mtp)
        embedding = next((name for name in names if name.endswith("embed_tokens")), "model.embed_tokens")
        self._prefix = embedding.removesuffix("embed_tokens")
        self.slot = lru_cache(maxsize=None)(self._slot)

    def source_of(self, tensor: str) -> str:
        """The name under which `tensors` would have a tensor of the checkpoint."""
        if tensor.endswith(HEAD):
            return HEAD
        renames = self.settings.family.renames if self.tensors else {}
        parts = _EXPERT.sub("#", tensor.removeprefix(self._prefix)).split(".")
        return ".".join(["model", *(renames.get(part, part) for part in parts)])

    def _slot(self, module: Module) -> Slot:
        is_text = module.name.startswith(self._prefix) or module.role == "lm_head"
        is_beside = not is_text and self._checkpoint.model_type in MULTIMODAL
        has_weight = "weight" in module.tensors or len(module.shape) > 1
        parameters = [
            *["weight"] * has_weight,
            *(own for own in module.other_parameters if own not in _DROPPED),
        ]
        if is_beside or module.place.mtp or not parameters:
            return Slot(is_written=False, takes_scheme=False)
        found = self.tensors.get(self.source_of(f"{module.name}.weight"))
        return Slot(True, found[0].is_matrix if found else len(module.shape) == 2, tuple(parameters))

    @cached_property
    def tied_pair(self) -> tuple[Module, Module] | None:
        checkpoint = self._checkpoint
        embedding = checkpoint.modules.get(f"{self._prefix}embed_tokens")
        head = next((own[0] for own in checkpoint.module_sets if own[0].role == "lm_head"), None)
        return (
            (embedding, head)
            if embedding and head and (head.tied or self._is_copy(head, embedding))
            else None
        )

    def _is_copy(self, head: Module, embedding: Module) -> bool:
        """Some tied models store their head as well. Samples guard against a config that is out of date."""
        checkpoint, tensors = self._checkpoint, (head.main_tensor, embedding.main_tensor)
        is_tied = not self._refusals and checkpoint.config.get(_TIED, self.settings.get(_TIED))
        is_adapted = checkpoint.adapter and any(own.name in checkpoint.adapter.changes for own in tensors)
        if not is_tied or is_adapted or len({(own.dtype, own.shape) for own in tensors}) > 1:
            return False
        size_bytes = min(_SAMPLE_BYTES, tensors[0].size_bytes)
        last = tensors[0].size_bytes - size_bytes
        return all(
            len({checkpoint.source.read(own.file, own.offset + start, size_bytes) for own in tensors}) == 1
            for start in (0, last // 2, last)
        )

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return vocabulary(self._checkpoint, self.settings.count("vocab_size"))

    @cached_property
    def problems(self) -> tuple[Problem, ...]:
        if self._refusals:
            return self._refusals
        if "modules.json" in self._checkpoint.source.files:
            cause = "This is a sentence-transformers model, whose pooling mqtui does not write to GGUF."
            return (Problem("error", cause, OTHER_CONTAINER, code="gguf-setting", where="modules.json"),)
        fault = self._tensor_fault()
        faults = [Problem("error", fault, OTHER_CONTAINER, code="gguf-tensor")] if fault else []
        return (*faults, *self.vocabulary.problems, *self._notes())

    def _tensor_fault(self) -> str | None:
        """llama.cpp refuses a file with a tensor too many, too few, or of another shape."""
        counts: dict[str, int] = defaultdict(int)
        strangers = []
        for module_set in self._checkpoint.module_sets:
            module = module_set[0]
            for parameter in self.slot(module).parameters:
                source = self.source_of(f"{module.name}.{parameter}")
                stored = module.tensors.get(parameter)
                is_packed = parameter == "weight" and (module.scheme or module.slice)
                shape = stored.shape if stored and not is_packed else module.shape
                counts[source] += len(module_set)
                if source not in self.tensors or self.tensors[source][0].source_shape != shape:
                    strangers.append(f"{module_set_name(module_set)}.{parameter}")
        missing = [
            source
            for source, (tensor, *_) in self.tensors.items()
            if counts[source] != (tensor.experts or 1)
            and (source in (EMBEDDING, HEAD) or not tensor.is_optional)
        ]
        architecture = f"GGUF's architecture {excerpt(self.settings.family.architecture)}"
        if strangers:
            return f"{architecture} has no place for {names_text(strangers)}."
        if missing:
            return f"{architecture} needs {names_text(missing)}, which the model lacks."
        if any(own.half is not None and own.shape[0] % 16 for (own, *_) in self.tensors.values()):
            return "The MLP's width is no multiple of 16, so its gate and up rows cannot be stored apart."
        return None

    def _notes(self) -> Iterator[Problem]:
        module_sets = [own for own in self._checkpoint.module_sets if not self.slot(own[0]).is_written]
        if any(own[0].kind != "other" and not own[0].place.mtp for own in module_sets):
            cause = "Only the text model is written, so the file takes no images."
            yield Problem("note", cause, code="text-model-only")
        if drafts := [own for own in module_sets if own[0].place.mtp and own[0].kind != "other"]:
            cause = f"The MTP block only drafts tokens, and is left out: {module_sets_text(drafts)}."
            yield Problem("note", cause, code="mtp-left-out")
        if window := ignored_window(self.settings):
            cause = (
                f"llama.cpp does not apply this model's sliding window, so the file declares a context of "
                f"{window:,} tokens, within which that changes nothing."
            )
            yield Problem("note", cause, code="context-shortened")


contents_of = lru_cache(maxsize=4)(Contents)
