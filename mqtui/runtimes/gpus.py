"""NVIDIA's generations of GPU by compute capability, the common cards, and RAM in the place of a card."""

import math
import os
import re
import subprocess
from difflib import get_close_matches
from functools import cache
from typing import NamedTuple

import psutil

from mqtui.errors import InputError
from mqtui.formats.schemes import Scheme
from mqtui.text import excerpt, one_line

GENERATIONS = {
    7.5: "Turing",
    8.0: "Ampere",
    8.9: "Ada",
    9.0: "Hopper",
    10.0: "Blackwell",
    12.0: "Blackwell RTX",
}
MIB, GIB = 2**20, 2**30
RAM = "RAM"
"""After a size or `auto`, it names a machine's main memory."""

# By capability, each card with the MiB that nvidia-smi shows.
# A name without its size means the first card of that name, so the smaller comes first.
_MEMORY_MIB = {
    6.0: {"P100": 16384},
    6.1: {"GTX 1080 Ti": 11264, "P40": 23040},
    7.0: {"V100 16GB": 16384, "V100 32GB": 32768},
    7.5: {"T4": 15360, "RTX 2080 Ti": 11264, "Titan RTX": 24576, "Quadro RTX 8000": 49152},
    8.0: {"A30": 24576, "A100 40GB": 40960, "A100 80GB": 81920, "A800": 81920},
    8.6: {
        "RTX 3060": 12288, "RTX 3060 Ti": 8192, "RTX 3070": 8192, "RTX 3070 Ti": 8192, "RTX 3080": 10240,
        "RTX 3080 Ti": 12288, "RTX 3090": 24576, "RTX 3090 Ti": 24564, "RTX A4000": 16376,
        "RTX A4500": 20470, "RTX A5000": 24564, "RTX A6000": 49140, "A10": 23028, "A10G": 23028, "A40": 46068,
    },
    8.9: {
        "RTX 4060": 8188, "RTX 4060 Ti 8GB": 8188, "RTX 4060 Ti 16GB": 16380, "RTX 4070": 12282,
        "RTX 4070 Super": 12282, "RTX 4070 Ti": 12282, "RTX 4070 Ti Super": 16376, "RTX 4080": 16376,
        "RTX 4080 Super": 16376, "RTX 4090": 24564, "RTX 4000 Ada": 20475, "RTX 5000 Ada": 32760,
        "RTX 6000 Ada": 49140, "L4": 23034, "L20": 46068, "L40": 46068, "L40S": 46068,
    },
    9.0: {"H100": 81559, "H100 NVL": 95830, "H800": 81559, "H20": 97871, "H200": 143771, "GH200": 97871},
    10.0: {"B200": 183359, "GB200": 189471},
    10.3: {"B300": 275040},
    12.0: {
        "RTX 5060": 8151, "RTX 5060 Ti 8GB": 8151, "RTX 5060 Ti 16GB": 16311, "RTX 5070": 12227,
        "RTX 5070 Ti": 16303, "RTX 5080": 16303, "RTX 5090": 32607, "RTX PRO 4000": 24467,
        "RTX PRO 5000": 48935, "RTX PRO 6000": 97887,
    },
}  # fmt: skip
_WITH_ECC = ("p40", "t4", "a10", "a10g", "a40", "l4", "l20", "l40", "l40s")
"""These are sold by their memory before ECC takes a sixteenth of it."""
_CPU_MEMORY = {("gh200", size * GIB) for size in (120, 240, 480)}
"""Superchips are named after their CPU's memory."""
_SIZE = re.compile(r"(?<![\d.])(\d{1,6}(?:\.\d{1,6})?) ?([gm])(?:i?b|(?<!10g))(?![a-z])")
_RUNS_IN_RAM = re.compile(r"cpu|none|laptop|mac|apple|metal|mps|m[1-9](?!\d)")
_FILLER = re.compile(
    r"nvidia|geforce|tesla|quadro|[rg]tx|generation|blackwell|(workstation|server) edition|max.q|"
    r"vram|sxm\d?|pci.?e|hbm\de?|(?<=200) nvl|[^a-z\d]"
)


class Gpu(NamedTuple):
    name: str
    memory_bytes: int
    capability: float | None = None
    """It is None if only a memory size was given."""
    is_ram: bool = False
    """Whether it is a machine's main memory, as on a laptop or a Mac."""

    @property
    def generation(self) -> float | None:
        """The newest capability in `GENERATIONS` that this card has reached."""
        return max((known for known in GENERATIONS if known <= (self.capability or 0)), default=None)

    @property
    def size_text(self) -> str:
        """Its memory as it is sold: `24 GB`."""
        key, named_bytes = _parts(self.name)
        usable_bytes = self.memory_bytes * 16 / 15 if key in _WITH_ECC else self.memory_bytes
        is_named = named_bytes and (key, named_bytes) not in _CPU_MEMORY
        return f"{named_bytes / GIB if is_named else math.ceil(usable_bytes / GIB):.4g} GB"


CARDS = tuple(
    Gpu(name, memory_mib * MIB, capability)
    for capability, cards in _MEMORY_MIB.items()
    for name, memory_mib in cards.items()
)


def memory_text(size_bytes: int) -> str:
    """Part of a card's memory. Cards are sold by the GiB, so only in that unit do the parts add up."""
    return f"{size_bytes / GIB:.1f} GiB" if size_bytes >= GIB else f"{size_bytes / MIB:.1f} MiB"


def gpu_name(capability: float) -> str:
    return f"{GENERATIONS[capability]} ({capability})"


def native_capability(scheme: Scheme) -> float:
    """The first GPUs that multiply in the scheme's own activations. Older ones run it weight-only."""
    if not scheme.activations or scheme.activations.type == "int":
        return min(GENERATIONS)
    if scheme.scale_type:
        return 10.0
    return 9.0 if scheme.block or scheme.is_integer else 8.9


def names_ram(typed: str | None) -> bool:
    return bool(typed and _parts(typed)[0].endswith("ram"))


def find_memory(typed: str) -> Gpu:
    """As `find_gpu`, for a runtime that takes any card, or RAM. Without a card, `auto` is the RAM here."""
    is_auto = typed.strip().lower() == "auto"
    if not (names_ram(typed) or (is_auto and not installed_gpus())):
        return _smallest_here() if is_auto else _named(typed)
    key, size_bytes = _parts(typed)
    if key in ("auto", "autoram", "ram") and not _SIZE.search(typed.lower()):
        size_bytes = psutil.virtual_memory().total
    elif key not in ("ram", "ofram") or not size_bytes or "-" in typed:
        cause = f"{excerpt(typed.removesuffix(RAM).strip())} is not an amount of memory."
        raise _unusable(cause, "Write it with its unit, such as 16GB.", "unknown-gpu", "memory")
    return Gpu(f"{round(size_bytes / GIB, 2):.4g} GB {RAM}", size_bytes, is_ram=True)


def find_gpu(typed: str) -> Gpu:
    """A card however it is spelt, a size, a card with another size, or `auto` for this machine's."""
    if names_ram(typed):
        cause = "vLLM needs a GPU. To run in RAM, a model must be a GGUF file."
        remedy = 'Use container = "gguf", as the gguf presets do, or name a card.'
        raise _unusable(cause, remedy, "needs-gpu", "container")
    gpu = _smallest_here() if typed.strip().lower() == "auto" else _named(typed)
    if gpu.capability and not gpu.generation:
        cause = f"{gpu.name} has compute capability {gpu.capability}, and vLLM needs {min(GENERATIONS)}."
        remedy = 'Choose a newer card: the T4 is the oldest that works. Or use container = "gguf".'
        raise _unusable(cause, remedy, "gpu-too-old")
    return gpu


def _unusable(cause: str, remedy: str, code: str, option: str = "gpu") -> InputError:
    return InputError(cause, remedy, code=code, where="serve.gpu", options=(option,))


def _parts(text: str) -> tuple[str, int]:
    """Split a name into its model, without brand words, and its size in bytes. A GB here is a GiB."""
    size = _SIZE.search(text := text.lower().replace("_", " "))
    size_bytes = round(float(size[1]) * (GIB if size[2] == "g" else MIB)) if size else 0
    return _FILLER.sub("", _SIZE.sub(" ", text, count=1)), size_bytes


@cache
def _cards_by_key() -> dict[str, list[Gpu]]:
    cards: dict[str, list[Gpu]] = {}
    for card in CARDS:
        cards.setdefault(_parts(card.name)[0], []).append(card)
    return cards


def _named(typed: str) -> Gpu:
    key, size_bytes = _parts(typed)
    if size_bytes and not key and "-" not in typed:
        return Gpu(f"{size_bytes / GIB:.4g} GB GPU", size_bytes)
    cards = _cards_by_key()
    if key not in cards:
        cause = f"{excerpt(typed)} is not a GPU that mqtui knows."
        if _RUNS_IN_RAM.match(key):
            raise _unusable(
                cause, "For a Mac or a CPU, give its RAM, as in 16GB RAM.", "unknown-gpu", "memory"
            )
        raise _unusable(cause, _nearest(key), "unknown-gpu")
    for card in cards[key]:
        if not size_bytes or (key, size_bytes) in _CPU_MEMORY or 0.9 < card.memory_bytes / size_bytes < 1.05:
            return card
    name = re.sub(r" \d+GB$", "", cards[key][0].name)
    return Gpu(f"{name} {size_bytes / GIB:.4g}GB", size_bytes, cards[key][0].capability)


def _nearest(key: str) -> str:
    if key.isdecimal() and len(key) < 4:
        return f"For a size, write {key}GB."
    cards = _cards_by_key()
    near = [known for known in cards if len(key) > 3 and key in known] or get_close_matches(
        key, cards, 4, 0.6
    )
    hint = f"Did you mean {' or '.join(cards[known][0].name for known in near[:4])}? " if near else ""
    return f"{hint}Any card can be given by its memory, such as 24GB."


@cache
def installed_gpus() -> tuple[Gpu, ...]:
    """The GPUs that CUDA programs would see here. nvidia-smi is asked, to avoid importing torch."""
    query = ["nvidia-smi", "--query-gpu=index,uuid,name,memory.total,compute_cap", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, errors="replace", timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return tuple(
        Gpu(one_line(name).removeprefix("NVIDIA "), int(memory_mib) * MIB, float(capability))
        for index, uuid, name, memory_mib, capability in re.findall(
            r"(?m)^(\d+), (\S+), (.+), (\d+) MiB, (\d+\.\d+)\s*$", listing
        )
        if visible is None or {index, uuid} & set(visible.replace(" ", "").split(","))
    )


def _smallest_here() -> Gpu:
    if not (gpus := installed_gpus()):
        cause = "nvidia-smi shows no GPU with memory of its own on this machine."
        raise _unusable(cause, "Name the card that will serve it, such as RTX 4090 or 24GB.", "no-gpu-found")
    return min(gpus, key=lambda gpu: gpu.memory_bytes)
