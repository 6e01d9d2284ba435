"""The questions that the runtime rules ask about a module."""

from mqtui.formats.schemes import BLOCK_SIZE
from mqtui.runtimes import families
from mqtui.runtimes.subject import Item, Subject

_RESTACKING = families.TRIED - families.NO_SPLIT_EXPERTS - families.SPLIT_EXPERTS_ONLY


class Case:
    def __init__(self, subject: Subject, item: Item) -> None:
        self.subject, self.item = subject, item
        self.module, self.scheme = item.module, item.scheme
        self.family = subject.model_type
        self.is_packed = item.storage == "pack-quantized"
        self.is_split_expert = item.is_routed and not item.module.is_bank
        self.is_restacked = self.is_split_expert and not self.module.place.mtp and self.family in _RESTACKING
        """Whether transformers decodes these experts into one float bank as it loads."""

        scheme, activations = item.scheme, item.scheme and item.scheme.activations
        self.format = scheme.format if scheme else None
        self.widths = (
            f"{'int' if scheme.is_integer else 'fp'} W{scheme.bits}A{scheme.activation_bits}"
            if scheme
            else ""
        )
        self.is_weight_only_int = self.widths.startswith("int") and not activations
        self.strategy = scheme.strategy if scheme else None
        self.strategies = self.strategy, activations.strategy if activations else None
        self.is_symmetric = not scheme or scheme.symmetric
        self.is_static = bool(scheme and scheme.input_scale_name)
        self.quantized_kind = self.module.kind if scheme else None
        self.quantized_role = self.module.role if scheme else None

    def splits_a_fused_set(self) -> bool:
        return any(sibling.scheme != self.scheme for sibling in self.subject.siblings(self.item))

    def splits_a_block(self) -> bool:
        """Fused parts are stacked, so each but the last must end on a block's edge."""
        if self.strategy != "block" or self.module.shape[0] % BLOCK_SIZE == 0:
            return False
        return self.item.is_routed or any(self.item is each for each in self.subject.siblings(self.item)[:-1])

    def suits_marlin(self) -> bool:
        assert self.scheme
        return self.scheme.group_size in (None, 32, 64, 128) and (self.is_symmetric or self.scheme.bits == 4)

    def meets_another_expert_scheme(self) -> bool:
        """transformers' FP8 path alone lets unquantized experts through."""
        group = self.subject.experts_group if self.is_restacked else None
        if not (group and group.scheme):
            return False
        if self.scheme is None:
            return group.scheme.format not in ("fp8", "mxfp8")
        return self.scheme.weights_only != group.scheme.weights_only

    def can_be_restacked(self) -> bool:
        plain_fp8 = self.format == "fp8" and self.strategy != "block"
        return plain_fp8 or (self.is_packed and self.is_symmetric) or self.format in (None, "mxfp4", "nvfp4")

    def is_in_siglip(self) -> bool:
        tower = self.subject.config.get("vision_config")
        in_tower = self.quantized_role == "vision" and self.module.layer is not None
        return in_tower and isinstance(tower, dict) and "siglip" in str(tower.get("model_type"))
