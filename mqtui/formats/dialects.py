"""The keys of a tool's description of its checkpoint, so that none is passed over unread."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from mqtui.formats.tensors import Settings

COMMON_KEYS = "quant_method ignore ignored_layers exclude_modules modules_to_not_convert modules_to_convert"
"""Which modules are quantized, which their tensors show anyway."""


@dataclass(frozen=True)
class Dialect:
    methods: tuple[str, ...]
    """Its values of `quant_method`."""
    free_keys: str
    """Keys that are understood whatever they say, or that only record how the checkpoint was made."""
    bound_keys: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    """Keys with the values, in lower case, at which they are understood."""

    def refused(self, settings: Settings) -> Iterator[tuple[str, object]]:
        """The settings that are known to ask for something that mqtui does not read."""
        for key, values in self.bound_keys.items():
            value = settings.get(key)
            if value and (value.lower() if isinstance(value, str) else value) not in values:
                yield key, value

    def unknown(self, settings: Settings) -> Iterator[tuple[str, object]]:
        """The settings of other keys. One that is empty or switched off changes nothing."""
        known = {*COMMON_KEYS.split(), *self.free_keys.split(), *self.bound_keys}
        return ((key, value) for key, value in settings.items() if value and key not in known)
