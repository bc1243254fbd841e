"""Parsing and formatting of amounts with units, such as 900MB, 1.3B and 20us."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fractions import Fraction

_DECIMAL = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_BYTES = {
    **_DECIMAL,
    **{f"{prefix}b": size for prefix, size in _DECIMAL.items()},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", start=1)},
}
_COUNTS = _DECIMAL | {"b": 10**9}
_TOKENS = _COUNTS | {"k": 2**10, "m": 2**20}  # a context of 256K has 262,144
_FLOPS_PREFIXES = _DECIMAL | {"p": 10**15}
_FLOPS = {prefix + name: size for prefix, size in _FLOPS_PREFIXES.items() for name in ("", "flop", "flops")}
_BITS = re.compile(r"(.*[\d\sKMGT])b/s|(.*)(?:bps|bits?(?:/s)?)")
_SECONDS = {"": 1, "s": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6}
_AMOUNT = re.compile(r"((?:\d{1,3}(?:,\d{3}){1,6}|\d{1,20})?(?:\.\d{1,20})?(?:e\d{1,2})?) ?([a-z%]*)")


def parse_bytes(text: str, flag: str, whole: int | None = None) -> int:
    """Parse a size in bytes. If `whole` is given, the text may be a percentage of it."""
    return _parse(text, flag, _BYTES, "900MB or 1.5GiB", whole)


def parse_count(text: str, flag: str, whole: int | None = None) -> int:
    return _parse(text, flag, _COUNTS, "400M or 1.3B", whole)


def parse_tokens(text: str, flag: str) -> int:
    """Parse a count of tokens, a width or a number of devices, such as 256K. K and M are powers of two."""
    return _parse(text, flag, _TOKENS, "4096 or 256K", None)


def parse_flops(text: str, flag: str) -> int:
    return _parse(text.removesuffix("/s"), flag, _FLOPS, "600T or 1.2PFLOPS", None)


def parse_bandwidth(text: str, flag: str) -> float:
    """Parse a bandwidth, such as 450GB/s or 400Gb/s, into bytes per second. A lower-case b means bits."""
    in_bits = _BITS.fullmatch(text.strip())
    amount = in_bits[1] or in_bits[2] if in_bits else re.sub(r"(?i)(/s|ps)\s*$", "", text)
    return _parse(amount, flag, _BYTES, "450GB/s or 400Gb/s", None) / (8 if in_bits else 1)


def parse_seconds(text: str, flag: str) -> float:
    number = text.strip().rstrip("smuµ")
    with suppress(ValueError, KeyError):
        return float(number) * _SECONDS[text.strip().removeprefix(number)]
    raise ValueError(f"{flag} must be a time like 20us or 0.5ms, got {text!r}")


def parse_share(text: str, flag: str) -> float:
    number, is_percentage = text.strip().removesuffix("%"), text.strip().endswith("%")
    with suppress(ValueError):
        if 0 <= (share := float(number) / (100 if is_percentage else 1)) <= 1:
            return share
    raise ValueError(f"{flag} must be a share from 0 to 1, like 0.85 or 85%, got {text!r}")


def _parse(text: str, flag: str, units: Mapping[str, int], examples: str, whole: int | None) -> int:
    known: dict[str, int | Fraction] = {**units, **({} if whole is None else {"%": Fraction(whole, 100)})}
    match = _AMOUNT.fullmatch(text.strip().lower().replace("_", ""))
    if not match or not match[1].partition("e")[0] or match[2] not in known:
        share = "" if whole is None else ", or a share like 40%"
        raise ValueError(f"{flag} must be like {examples}{share}, got {text!r}")
    number, unit = Fraction(match[1].replace(",", "")), match[2]
    is_too_small = not number or (unit != "%" and number * known[unit] < 1)
    if is_too_small or (not unit and number.denominator != 1):
        share = "" if whole is None else " A share needs its % sign."
        raise ValueError(f"{flag} must be a whole number above 0, or have a unit, got {text!r}.{share}")
    return int(number * known[unit])


def in_bytes(size: int) -> str:
    return _scaled(size, 1000, (" B", " kB", " MB", " GB", " TB"))


def in_binary_bytes(size: int) -> str:
    return _scaled(size, 1024, (" B", " KiB", " MiB", " GiB", " TiB"))


def in_count(count: float) -> str:
    return _scaled(count, 1000, ("", "k", "M", "B", "T"))


def in_seconds(seconds: float) -> str:
    return _scaled(seconds * 1e6, 1000, (" µs", " ms", " s"), digits=3)


def in_duration(seconds: float) -> str:
    """Round a waiting time to the unit that people use for it."""
    if seconds < 90:
        return f"{seconds:.2g} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:,.1f} h"


def _scaled(amount: float, base: int, units: Sequence[str], digits: int = 4) -> str:
    power = max(power for power in range(len(units)) if not power or amount >= base**power)
    return f"{float(f'{amount / base**power:.{digits}g}'):.12g}{units[power]}"
