"""The numbers in an SDNQ file: what each type's codes stand for, and where their bits lie."""

import functools
import re

import torch
from torch import Tensor

Field = tuple[int, int, int]
"""Some bits of one code: which code of its run, its lowest bit here, and how many."""

_TYPE = re.compile(r"(u?)int(\d{1,2})|float(\d{1,2})_e(\d)m(\d{1,2})fn(u?)")
_WIDEST = 16


@functools.cache
def _words(bits: int) -> list[list[Field]]:
    """The fields of each word in a run of codes, from its lowest bit. A word has 8 bits, or 16 for wider codes."""
    spare = (8 if bits <= 8 else 16) - bits
    if spare % bits == 0:
        return [[(code, 0, bits) for code in range(1 + spare // bits)]]
    if bits % spare == 0:
        last = bits // spare
        return [[(i, 0, bits), (last, bits - spare * (i + 1), spare)] for i in range(last)]
    if bits == 10:
        return [[(code, 2 * low, 2 * count) for code, low, count in word] for word in _words(5)]
    tails: dict[int, list[list[Field]]] = {
        3: [[(3, 0, 3), (6, 0, 2)], [(4, 0, 3), (7, 0, 2)], [(5, 0, 3), (6, 2, 1), (7, 2, 1)]],
        5: [[(5, 0, 3)], [(6, 0, 3)], [(7, 0, 3)], [(5, 3, 2), (7, 4, 1)], [(6, 3, 2), (7, 3, 1)]],
        9: [[(8 + i, 0, 7)] for i in range(8)],
        11: [[(8 + i, 0, 5)] for i in range(8)],
        13: [*([(13 + i % 3, i - i % 3, 3)] for i in range(12)), [(13, 12, 1), (14, 12, 1), (15, 12, 1)]],
    }
    leftovers: dict[int, list[list[Field]]] = {
        9: [[(code, 7, 2) for code in range(8, 16)]],
        11: [
            [(8, 5, 6), (11, 5, 6), (14, 5, 4)],
            [(9, 5, 6), (12, 5, 6), (15, 5, 4)],
            [(10, 5, 6), (13, 5, 6), (14, 9, 2), (15, 9, 2)],
        ],
    }
    return [[(i, 0, bits), *tail] for i, tail in enumerate(tails[bits])] + leftovers.get(bits, [])


def run_length(bits: int) -> int:
    """How many codes are packed together. A weight must have a whole number of runs."""
    return 1 + max(code for word in _words(bits) for code, _, _ in word)


def packed_shape(count: int, bits: int) -> tuple[int, ...]:
    runs, words = count // run_length(bits), len(_words(bits))
    return (runs, words) if words > 1 else (runs,)


def pack(codes: Tensor, bits: int) -> Tensor:
    """uint8 codes of fewer than 8 bits, as bytes."""
    runs = codes.reshape(-1, run_length(bits))
    words = runs.new_zeros(len(runs), len(_words(bits)))
    for index, fields in enumerate(_words(bits)):
        place = 0
        for code, low, count in fields:
            words[:, index] |= (runs[:, code] >> low & 2**count - 1) << place
            place += count
    return words.reshape(packed_shape(codes.numel(), bits))


def _unpack(packed: Tensor, bits: int) -> Tensor:
    words = packed.reshape(-1, len(_words(bits))).to(torch.uint8 if bits <= 8 else torch.int32)
    runs = words.new_zeros(len(words), run_length(bits))
    for index, fields in enumerate(_words(bits)):
        place = 0
        for code, low, count in fields:
            runs[:, code] |= (words[:, index] >> place & 2**count - 1) << low
            place += count
    return runs.flatten()


def bits_of(name: str) -> int:
    found = _TYPE.fullmatch(name)
    bits = int(found[2] or found[3]) if found else 0
    if not 0 < bits <= _WIDEST:
        raise ValueError(f"its type {name!r} is unknown")
    return bits


def is_packed(stored: Tensor, name: str) -> bool:
    return not stored.is_floating_point() and bits_of(name) % 8 != 0


def numbers(stored: Tensor, name: str) -> Tensor:
    """What a tensor of the type called `name` stands for, in float32. One that was packed comes back flat."""
    if stored.is_floating_point():
        return stored.float()
    bits, found = bits_of(name), _TYPE.fullmatch(name)
    assert found is not None
    codes = _unpack(stored, bits) if bits % 8 else stored
    if found[2]:
        return codes.float() - (2 ** (bits - 1) if bits % 8 and not found[1] else 0)
    codes, exponent_bits, fraction_bits = codes.int(), int(found[4]), int(found[5])
    exponent, fraction = codes >> fraction_bits & 2**exponent_bits - 1, codes & 2**fraction_bits - 1
    bias = 2 ** (exponent_bits - 1) - 1
    size = (fraction / 2**fraction_bits + (exponent > 0)) * torch.exp2(exponent.clamp(min=1).float() - bias)
    return size if found[6] else torch.where(codes >> bits - 1 & 1 == 1, -size, size)
