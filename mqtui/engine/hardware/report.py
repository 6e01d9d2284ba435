"""What `mqtui doctor` finds. Importing this does not import torch."""

from typing import Any

from pydantic import BaseModel


class DeviceReport(BaseModel, frozen=True):
    device: str
    name: str
    capability: str | None = None
    free_bytes: int
    total_bytes: int


class CacheReport(BaseModel, frozen=True):
    name: str
    path: str
    size_bytes: int
    free_bytes: int
    writable: bool


class KernelReport(BaseModel, frozen=True):
    """Rates are gigabytes of BF16 weights a second: with the default method, and for a mere copy."""

    backend: str
    device: str
    format: str
    agrees: bool = False
    gb_per_s: float | None = None
    copy_gb_per_s: float | None = None


class DoctorReport(BaseModel, frozen=True):
    ok: bool
    system: str
    versions: dict[str, str | None]
    compiler: str | None
    devices: list[DeviceReport]
    hub: str
    caches: list[CacheReport]
    kernels: list[KernelReport]
    problems: list[dict[str, Any]]
