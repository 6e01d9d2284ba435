"""The container that llama.cpp, Ollama and LM Studio load."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from mqtui.checkpoint.checkpoint import Checkpoint, module_sets_text, open_checkpoint
from mqtui.checkpoint.descriptions import without_descriptions
from mqtui.checkpoint.headers import Listed, data_offsets
from mqtui.checkpoint.module import Module
from mqtui.containers.container import Container, EncodedRows, Shard, Slot, TensorPart, WeightSet
from mqtui.containers.gguf.contents import contents_of
from mqtui.containers.gguf.description import describe
from mqtui.errors import Problem, errors_in
from mqtui.formats.ggml import GGUF
from mqtui.formats.schemes import Activations, Scheme
from mqtui.formats.tensors import Spec, Specs

_PACKED_ROWS = 4096  # packing takes four bytes a weight, and calibration hands over a whole embedding


class Gguf(Container):
    """The parts that need NumPy are imported on first use."""

    formats = GGUF
    vector_dtype = "F32"
    embeds_side_files = True
    cache_advice = "llama.cpp quantizes its cache as it runs: `llama-server -ctk q8_0 -ctv q8_0`."

    def slot(self, source: Checkpoint, module: Module) -> Slot:
        return contents_of(source).slot(module)

    def tied_pair(self, source: Checkpoint) -> tuple[Module, Module] | None:
        return contents_of(source).tied_pair

    def problems(self, source: Checkpoint, modules: Sequence[WeightSet]) -> Iterator[Problem]:
        contents = contents_of(source)
        yield from contents.problems
        stacks: dict[str, list[WeightSet]] = defaultdict(list)
        for own in modules:
            if own.is_routed and own.tensors:
                stacks[contents.source_of(own.name)].append(own)
        if mixed := [own for own in stacks.values() if len({part.tensors["weight"] for part in own}) > 1]:
            names = module_sets_text(tuple(chain(*(part.modules for part in own))) for own in mixed)
            cause = (
                f"GGUF gives all the experts of a projection one type, and these would have several: {names}."
            )
            yield Problem(
                "error", cause, "Select them together.", code="experts-mixed", module=mixed[0][0].name
            )

    def specs(self, scheme: Scheme, shape: tuple[int, ...], scale_dtype: str) -> Specs:
        return {"weight": Spec(scheme.label, shape)}

    def pack(self, rows: EncodedRows) -> Iterable[TensorPart]:
        from mqtui.containers.gguf.packing import pack

        for start in range(0, rows.codes.shape[1], _PACKED_ROWS):
            piece = slice(start, start + _PACKED_ROWS)
            blocks = pack(rows._replace(codes=rows.codes[:, piece], scales=rows.scales[:, piece]))
            yield TensorPart("weight", (rows.first_row + start) * blocks.shape[2], blocks)

    def config(
        self, source: Checkpoint, modules: Sequence[WeightSet], kv_cache: Activations | None
    ) -> dict[str, Any]:
        config = without_descriptions(source.config)
        is_refused = errors_in(contents_of(source).problems)
        return config | {GGUF: None if is_refused else describe(source, modules)}

    def lay_out(
        self, source: Checkpoint, config: Mapping[str, Any], tensors: Mapping[str, list[Listed]]
    ) -> list[Shard]:
        from mqtui.containers.gguf.layout import lay_out

        listed = [*chain(*tensors.values())]
        if not config[GGUF]:  # a plan that is refused still shows a size
            return [Shard("model.gguf", b"", listed, data_offsets(listed))]
        return lay_out(contents_of(source), config[GGUF], listed)

    def open(self, folder: Path) -> Checkpoint:
        return open_checkpoint(folder)

    def is_as_planned(self, written: Checkpoint, shards: Sequence[Shard]) -> bool:
        """The reader names tensors in its own way, so the files are compared by their headers and sizes."""
        files = written.source
        return written.shards == [shard.file for shard in shards] and all(
            files.files[shard.file] == shard.size_bytes
            and files.read(shard.file, 0, len(shard.header)) == shard.header
            for shard in shards
        )

    def check(self, checkpoint: Checkpoint, values: bool) -> Iterable[Problem]:
        from mqtui.containers.gguf.checks import check

        return check(checkpoint, values)
