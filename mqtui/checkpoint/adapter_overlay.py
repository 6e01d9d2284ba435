"""Match each tensor of a LoRA adapter with the tensors of its base that it changes."""

import re
from collections import defaultdict
from typing import NamedTuple

from mqtui.checkpoint.adapter_base import Base
from mqtui.checkpoint.adapter_changes import Change, Lora, Matrix, Tokens
from mqtui.checkpoint.adapter_experts import Bank, ExpertNames, expert_loras, fits_bank
from mqtui.checkpoint.adapter_settings import AdapterSettings, unsupported
from mqtui.checkpoint.headers import TensorInfo
from mqtui.checkpoint.module import Module
from mqtui.checkpoint.sources import Source
from mqtui.errors import InputError
from mqtui.formats.tensors import FLOAT_DTYPES, tensor_bytes
from mqtui.text import names_text, one_line

_WRAPPER = re.compile(r"\.(base_layer|token_adapter|modules_to_save(\.default)?)(?![^.])")
_FACTOR = re.compile(r"(.+)\.lora_((?:embedding_)?[AB]|B\.bias|magnitude_vector)(?:\.weight)?")
_TOKENS = ".trainable_tokens_delta"
# Copies of the base that are saved beside what replaces them, and state that only training uses.
_UNUSED = re.compile(r"\.(original_module|trainable_tokens_original|lora_(velora|monteclora)_\w+)(?![^.])")
_STACKED_ORDER = ("gate_up_proj", "gate_proj", "up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias")
"""As transformers registers these parameters, which is the order in which PEFT wraps them."""
_TRANSPOSED_FAMILIES = {"aria", "aria_text", "ergo", "gpt_oss", "openai_privacy_filter"}
"""Those whose experts tell PEFT that they are [in, out]."""

Factors = dict[str, TensorInfo]
"""One LoRA's tensors, by what follows `lora_` in their names."""


class Target(NamedTuple):
    """A tensor of the base, as it would be stored if the base were unquantized."""

    tensor: TensorInfo
    module: Module
    is_quantized: bool = False


def unquantized_targets(base: Base) -> dict[str, Target]:
    targets: dict[str, Target] = {}
    for module in base.modules.values():
        parameters = module.other_parameters if module.scheme else module.tensors
        targets |= {own.name: Target(own, module) for own in map(module.tensors.__getitem__, parameters)}
        if module.scheme:
            name = module.name if module.is_bare and ".experts." in module.name else f"{module.name}.weight"
            size_bytes = tensor_bytes(base.float_dtype, module.shape)
            file, offset = module.main_tensor.file, module.main_tensor.offset
            tensor = TensorInfo(name, file, base.float_dtype, module.shape, offset, size_bytes)
            targets[name] = Target(tensor, module, is_quantized=True)
    return targets


def loaded_name(tensor: TensorInfo) -> str:
    """An adapter's tensor by the name that it has in the model without PEFT's wrappers."""
    return _WRAPPER.sub("", tensor.name.removeprefix("base_model.model."))


class Overlay:
    def __init__(
        self, base: Base, targets: dict[str, Target], source: Source, settings: AdapterSettings
    ) -> None:
        self.base, self.targets, self.settings, self._source = base, targets, settings, source
        self._names = ExpertNames({name: own.tensor for name, own in targets.items()}, base)
        self._missing: list[str] = []
        self.changes: dict[str, Change] = {}
        """By the name of the merged tensor."""
        self.copied: set[str] = set()
        """The tensors of `modules_to_save`, which shared their values with nothing in training."""

    def add_all(self, tensors: list[TensorInfo]) -> None:
        wrapped: dict[str, dict[str, Factors]] = defaultdict(lambda: defaultdict(dict))
        tokens = []
        for tensor in tensors:
            name = loaded_name(tensor)
            if _UNUSED.search(name):
                continue
            factor = _FACTOR.fullmatch(name)
            if (factor or name.endswith(_TOKENS)) and tensor.dtype not in FLOAT_DTYPES:
                raise unsupported(self._source, f"holds {one_line(name)} as {tensor.dtype}")
            if factor:
                wrapped[factor[1]][tensor.name.rpartition(".lora_")[0]][factor[2]] = tensor
            elif name.endswith(_TOKENS):
                tokens.append((name.removesuffix(_TOKENS), tensor))
            elif ".lora_" in name:
                raise unsupported(self._source, f"holds {one_line(name)}, which mqtui does not know")
            else:
                self._add_saved(name, tensor)
        # These come second, since a saved embedding may have more rows than the base's.
        for owner, wrappers in wrapped.items():
            self._add_wrappers(owner, wrappers)
        for owner, tensor in tokens:
            self._add_tokens(owner, tensor)
        if self._missing:
            raise self.misfit(f"the model has no {names_text(dict.fromkeys(self._missing), 3)}")

    def change(self, name: str) -> Change:
        """The change of a stored tensor, which starts empty."""
        if name not in self.changes:
            tensor, module, is_quantized = self.targets[name]
            is_stacked = len(tensor.shape) == 3 and (module.is_stacked or ".experts." in name)
            self.changes[name] = Change(tensor, tensor.shape, is_stacked, module if is_quantized else None)
        return self.changes[name]

    def misfit(self, fault: str) -> InputError:
        return InputError(
            one_line(f"The adapter {self._source.name} does not fit {self.base.name}: {fault}."),
            "Give the model that it was trained on, and an intact copy of the adapter.",
            code="adapter-does-not-fit",
            where=self._source.name,
        )

    def _add_saved(self, loaded: str, tensor: TensorInfo) -> None:
        if len(tensor.shape) == 3 and (bank := self._names.bank(loaded)):
            return self._add_saved_bank(loaded, tensor, bank)
        if not (name := self._names.find(loaded)):
            return self._missing.append(loaded.removesuffix(".weight"))
        change = self.change(name)
        dtypes, shape = {tensor.dtype, change.base.dtype}, change.base.shape
        if len(dtypes) > 1 and not dtypes <= FLOAT_DTYPES.keys():
            raise unsupported(self._source, f"holds {one_line(loaded)} as {tensor.dtype}")
        if tensor.shape[1:] != shape[1:] or len(tensor.shape) != len(shape) or change.is_stacked:
            raise self.misfit(f"{name} is {list(tensor.shape)} in it, but {list(shape)} there")
        change.shape, change.saved = tensor.shape, {0: Matrix.of(tensor)}
        if self.settings.copies(loaded.rpartition(".")[0]):
            self.copied.add(name)

    def _add_saved_bank(self, loaded: str, tensor: TensorInfo, bank: Bank) -> None:
        count, height, _ = tensor.shape
        if count != len(bank.experts) or bank.shape not in (tensor.shape[1:], tensor.shape[:0:-1]):
            stored = [len(bank.experts), *bank.shape]
            raise self.misfit(f"{loaded} is {list(tensor.shape)} in it, but {stored} there")
        for expert, parts in enumerate(bank.experts):
            own = Matrix.of(tensor, 2).take(range(expert * height, (expert + 1) * height))
            for name, index, rows in parts:
                self.change(name).saved[index] = own.transposed(own.shape != bank.shape).take(rows)

    def _add_tokens(self, owner: str, tensor: TensorInfo) -> None:
        if not (name := self._names.find(f"{owner}.weight")):
            return self._missing.append(owner)
        change, ids = self.change(name), tuple(self.settings.token_ids(owner))
        if change.loras:
            raise unsupported(self._source, f"has both a LoRA and trainable_token_indices on {name}")
        if tensor.shape != (len(ids), *change.shape[1:]) or len(change.shape) != 2 or not ids:
            raise self.misfit(f"its {len(ids)} trainable_token_indices of {name} are {list(tensor.shape)}")
        if max(ids) >= change.shape[0]:
            fault = f"its trainable_token_indices reach {max(ids):,}, but {name} has {change.shape[0]:,} rows"
            raise self.misfit(f"{fault}, and was not saved with save_embedding_layers")
        change.tokens = Tokens(ids, Matrix.of(tensor))

    def _add_wrappers(self, owner: str, wrappers: dict[str, Factors]) -> None:
        """PEFT wraps a module once for each targeted parameter, and does not save which wrapper has which."""
        targeted = (f"{owner}.{leaf}" for leaf in self.settings.targeted_parameters(owner))
        parameters = [name for name in targeted if self._names.is_parameter(name)]
        innermost_first = [wrappers[path] for path in sorted(wrappers, key=len, reverse=True)]
        if (initialization := self.settings.decomposition) and (
            parameters or self._names.stacked_part(owner)
        ):
            raise unsupported(self._source, f"has {initialization} on {one_line(owner)}, not a linear layer")
        if not parameters and len(wrappers) == 1:
            return self._add_module(owner, innermost_first[0], ".base_layer." in min(wrappers))
        if len(parameters) != len(wrappers):
            counts = f"{len(wrappers)} LoRAs, but target_parameters finds {len(parameters)} of its parameters"
            raise self.misfit(f"{owner} has {counts}")
        known = [name for leaf in _STACKED_ORDER if (name := f"{owner}.{leaf}") in parameters]
        if 1 < len(parameters) != len(known):
            raise unsupported(
                self._source, f"does not say which LoRA is for which of {names_text(parameters)}"
            )
        banks = []
        for parameter, factors in zip(known or parameters, innermost_first, strict=True):
            if bank := self._names.bank(parameter):
                banks.append((parameter, bank, factors))
            elif stored := self._names.find(parameter):
                change = self.change(stored)
                change.loras[0] = [self._lora(parameter, factors, change.shape)._replace(is_rounded=True)]
        self._add_banks(banks)

    def _add_module(self, owner: str, factors: Factors, is_in_attention: bool) -> None:
        if part := self._names.stacked_part(owner):
            name, expert, outputs, is_transposed = part
            if self.settings.use_dora or "B.bias" in factors:
                fault = f"has use_dora or lora_bias on {one_line(owner)}, whose experts the base has stacked"
                raise unsupported(self._source, fault)
            change = self.change(name)
            shape = (len(outputs), change.matrix_shape[not is_transposed])
            lora = self._lora(owner, factors, shape)._replace(is_transposed=is_transposed, outputs=outputs)
            return change.loras.setdefault(expert, []).append(lora)
        if not (found := self._names.find(f"{owner}.weight") or self._names.find(f"{owner}.in_proj_weight")):
            return self._missing.append(owner)
        change, is_embedding = self.change(found), "embedding_A" in factors
        is_transposed = is_embedding or self.targets[found].module.kind == "conv1d"
        # The out_proj of a MultiheadAttention is wrapped together with its parent.
        target = owner.rpartition(".")[0] if is_in_attention else owner
        lora = self._lora(target, factors, change.shape[::-1] if is_transposed else change.shape)
        is_rounded = is_embedding or is_in_attention or found.endswith("in_proj_weight")
        is_rounded |= max(lora.blocks) > 1 or self.settings.init_lora_weights == "mica"
        scaling = lora.scaling * (2 if is_in_attention and self.settings.doubles_out_proj else 1)
        change.loras[0] = [lora._replace(scaling=scaling, is_transposed=is_transposed, is_rounded=is_rounded)]
        if bias := factors.get("B.bias"):
            if not (found := self._names.find(f"{owner}.bias")):
                raise unsupported(
                    self._source, f"has lora_bias, but {one_line(owner)} has no bias to take it"
                )
            self._require_shape(owner, "lora_B.bias", bias, self.change(found).shape)
            self.change(found).addend = Matrix.of(bias), scaling

    def _lora(self, target: str, factors: Factors, shape: tuple[int, ...]) -> Lora:
        """`shape` is [out, in], followed by a convolution's kernel."""
        if len(shape) < 2:
            raise self.misfit(f"{target} is not a matrix")
        (outputs, inputs, *kernel), rank = shape, self.settings.rank(target)
        down, up = (factors.get(part) or factors.get(f"embedding_{part}") for part in "AB")
        if down and down.shape[:1] != (rank,):
            raise self.misfit(
                f"the lora_A of {target} is {list(down.shape)}, but its config gives the rank {rank}"
            )
        if down and down.shape[1:2] != (inputs,) and (kernel or self.settings.use_qalora):
            fault = f"changes {one_line(target)}, a grouped convolution" if kernel else "has use_qalora"
            raise unsupported(self._source, fault)
        blocks = self.settings.blocks(target)
        magnitude, ones = factors.get("magnitude_vector"), (1,) * len(kernel)
        if magnitude or self.settings.use_dora:
            norms = (1, outputs, *ones) if kernel else (outputs,)
            self._require_shape(target, "magnitude", magnitude, norms if self.settings.use_dora else None)
        self._require_shape(target, "lora_B", up, (outputs, rank // blocks[0], *ones))
        self._require_shape(target, "lora_A", down, (rank, inputs // blocks[1], *kernel))
        assert up and down
        scaling = self.settings.scaling(target)
        lora = Lora(Matrix.of(up), Matrix.of(down), scaling, magnitude=magnitude, blocks=blocks)
        return lora._replace(decomposition=self.settings.decomposition)

    def _require_shape(
        self, target: str, label: str, tensor: TensorInfo | None, shape: tuple[int, ...] | None
    ) -> None:
        if (tensor and tensor.shape) != shape:
            found, needed = list(tensor.shape) if tensor else "missing", list(shape) if shape else "none"
            raise self.misfit(f"the {label} of {target} is {found}, where the model needs {needed}")

    def _add_banks(self, banks: list[tuple[str, Bank, Factors]]) -> None:
        """Which side of an expert A acts on depends on the family, on how it is stored and on PEFT's version.

        The shapes tell, and a square projection goes with its sibling. Alone, it is as in today's PEFT.
        """
        settings = self.settings
        if banks and settings.auto_mapping.get("unsloth_fixed") and not settings.lora_b_layout:
            raise InputError(
                f"The adapter {self._source.name} has no lora_B_layout, so an Unsloth from before 2026.9.6 "
                "saved it. That may have ordered the columns of its experts' lora_B unlike PEFT.",
                "Load it with a current Unsloth and save it again.",
                code="adapter-unsupported",
                where=self._source.name,
            )

        def fitting(is_transposed: bool) -> int:
            return sum(fits_bank(bank, own, settings.rank(name), is_transposed) for name, bank, own in banks)

        usual = self.base.model_type in _TRANSPOSED_FAMILIES and any(bank.is_stacked for _, bank, _ in banks)
        is_transposed = max((usual, not usual), key=fitting)
        for parameter, bank, factors in banks:
            if not fits_bank(bank, factors, rank := settings.rank(parameter), is_transposed):
                found = {f"lora_{part}": list(tensor.shape) for part, tensor in factors.items()}
                needed = f"{len(bank.experts)} experts of {list(bank.shape)} at the rank {rank}"
                raise self.misfit(f"{parameter} has {found}, which does not suit {needed}")
            lora = Lora(Matrix.of(factors["B"]), Matrix.of(factors["A"]), settings.scaling(parameter))
            lora = lora._replace(is_transposed=is_transposed, is_rounded=True)
            for name, index, own in expert_loras(bank, lora, settings.lora_b_layout == "grouped_by_expert"):
                self.change(name).loras[index] = [own]
