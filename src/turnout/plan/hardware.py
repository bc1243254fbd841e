"""`Hardware`: the FLOP rate and bandwidths of a device and its links, with profiles of common GPUs."""

from typing import Annotated, Self

from pydantic import BaseModel, Field

from turnout._validation import reading

_Rate = Annotated[float, Field(ge=1e3, le=1e21)]
_RATES = {"flops", "memory_bandwidth"}


class Hardware(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """The peak rates of one device. Bandwidths are in bytes per second, and per direction between devices.

    Attributes:
        source: where the values come from.
        flops: the FLOPs per second of dense bfloat16 GEMMs.
        link_bandwidth: from one device to the others of its node.
        network_bandwidth: from one device to other nodes.
        latency: the seconds that each exchange between devices takes at least. No datasheet gives it.
        uses_host_memory: whether `memory` is the machine's RAM, which Python and torch also take up.
        given: the fields that `replace` has changed.
    """

    name: str = "custom"
    source: str = "the caller"
    flops: _Rate
    memory_bandwidth: _Rate
    memory: Annotated[int, Field(gt=0, le=1 << 60)] | None = None
    link_bandwidth: _Rate | None = None
    network_bandwidth: _Rate | None = None
    node_devices: Annotated[int, Field(gt=0)] = 8
    latency: Annotated[float, Field(ge=0, le=1)] = 20e-6
    uses_host_memory: bool = False
    given: tuple[str, ...] = ()

    @classmethod
    def named(cls, name: str) -> "Hardware":
        if name.lower() not in PROFILES:
            names = f"{', '.join(PROFILES)} or local, or describe it with --memory and --flops"
            raise ValueError(f"unknown hardware {name!r}: choose from {names}")
        return PROFILES[name.lower()]

    @classmethod
    def measured(cls, device: str = "auto", *, dtype: str = "bfloat16") -> Self:
        """Measure this machine's memory bandwidth and `dtype` GEMM rate, but no links, in a few seconds."""
        from turnout.plan.probes import measure

        return cls(source="measured just now", **measure(device, dtype))

    def replace(self, **changes: float) -> Self:
        """Change some values. With other rates or another memory size, a profile loses its name."""
        is_profile = any(self.name == profile.name for profile in PROFILES.values())
        name = "custom device" if is_profile and changes.keys() & {*_RATES, "memory"} else self.name
        given = tuple(dict.fromkeys([*self.given, *changes]))
        labels = {"name": name, "given": given, "source": self.other_source + _as_given(given)}
        with reading("the hardware"):
            return self.model_validate(self.model_dump() | labels | changes)

    @property
    def other_source(self) -> str:
        """Where the values that are not in `given` come from."""
        return self.source.removesuffix(_as_given(self.given))

    @property
    def borrows_rates(self) -> bool:
        """Whether the user described another device, but left it a rate of one of the profiles."""
        is_from_profile = any(self.other_source == profile.source for profile in PROFILES.values())
        return is_from_profile and "memory" in self.given and not _RATES.issubset(self.given)

    @property
    def ridge(self) -> float:
        """The roofline's ridge point: the FLOPs that take as long as reading one byte."""
        return self.flops / self.memory_bandwidth


def _as_given(fields: tuple[str, ...]) -> str:
    return f"; {', '.join(fields)} as given" if fields else ""


def _profile(name: str, source: str, tflops: float, memory_mib: int, *gb_per_second: float) -> Hardware:
    memory, link, network = (1e9 * rate for rate in gb_per_second)
    return Hardware(
        name=name,
        source=source,
        flops=1e12 * tflops,
        memory=memory_mib * 2**20,
        memory_bandwidth=memory,
        link_bandwidth=link,
        network_bandwidth=network,
    )


# The datasheets double their FLOPs for sparsity, and their links for the two directions. These do not.
# The memory is what nvidia-smi or rocm-smi reports, since a datasheet's "80 GB" is nearer to 80 GiB.
PROFILES = {
    "a100": _profile("A100 SXM 80 GB", "NVIDIA's A100 and DGX A100 datasheets", 312, 81_920, 2039, 300, 25),
    "h100": _profile("H100 SXM", "NVIDIA's H100 and DGX H100 datasheets", 989.5, 81_559, 3350, 450, 50),
    "h200": _profile("H200 SXM", "NVIDIA's H200 and DGX H200 datasheets", 989.5, 143_771, 4800, 450, 50),
    "b200": _profile("B200", "NVIDIA's HGX B200 and DGX B200 datasheets", 2250, 183_359, 8000, 900, 50),
    "mi300x": _profile("MI300X", "AMD's MI300X datasheet; 400 Gb/s network", 1307.4, 196_592, 5300, 448, 50),
}
