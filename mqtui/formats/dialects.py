"""The keys that each tool writes in its `quantization_config`, so that an unknown one is noticed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from mqtui.formats.tensors import Settings

COMMON_KEYS = "quant_method ignore ignored_layers exclude_modules modules_to_not_convert modules_to_convert"
"""Keys that any tool may write. The module lists among them repeat what the tensors show."""


@dataclass(frozen=True)
class Dialect:
    methods: tuple[str, ...]
    """Its values of `quant_method`."""
    known_keys: str
    """Keys that are understood whatever they say, or that only record how the checkpoint was made."""
    known_values: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    """Keys that are understood only with one of these values, in lower case."""

    def refused(self, settings: Settings) -> Iterator[tuple[str, object]]:
        """The settings that are known to ask for something that mqtui does not read."""
        for key, values in self.known_values.items():
            value = settings.get(key)
            if value and (value.lower() if isinstance(value, str) else value) not in values:
                yield key, value

    def unknown(self, settings: Settings) -> Iterator[tuple[str, object]]:
        """The settings with unknown keys. Those that are empty or false are skipped, as they do nothing."""
        known = {*COMMON_KEYS.split(), *self.known_keys.split(), *self.known_values}
        return ((key, value) for key, value in settings.items() if value and key not in known)
