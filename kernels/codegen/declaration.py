"""What a `*_kernel.py` file states about its kernel: argument types, variants and grid."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Constant = bool | int | str
Variant = Mapping[str, Any]
COMPILER_OPTIONS = ("num_warps", "num_stages", "maxnreg")


def variants(*choices: Iterable[Variant], **axes: Iterable[Constant]) -> list[Variant]:
    """Every combination of one entry from each list of `choices` and one value from each of `axes`."""
    lists = [*choices, *([{name: value} for value in values] for name, values in axes.items())]
    return [{name: value for part in parts for name, value in part.items()} for parts in itertools.product(*lists)]


@dataclass(frozen=True)
class Argument:
    """A run-time argument, parsed from `[*]element[%multiple[?]]` or `element[block, shape]`.

    `*` makes a pointer. An element in capitals is the variant's constant of that name. `%16` promises a multiple of
    16 (bytes, for a pointer), which vector loads need; with `?` only variants whose ALIGNED is true promise it.
    A block shape, in expressions of the variant's constants, makes a Gluon tensor descriptor, swizzled by 128 bytes.
    """

    name: str
    pointer: bool
    element: str
    multiple: int
    only_if_aligned: bool
    block: tuple[str, ...]

    @classmethod
    def parse(cls, name: str, text: str) -> "Argument":
        match = re.fullmatch(r"(\*?)(\w+)(?:%(\d+)(\??)|\[(.+)\])?", text)
        if not match:
            raise ValueError(
                f"argument {name} has the type '{text}', which is not like *bf16%16, i32%8? or T[1, BLOCK]"
            )
        block = tuple(size.strip() for size in match[5].split(",")) if match[5] else ()
        return cls(name, bool(match[1]), match[2], int(match[3] or 1), bool(match[4]), block)

    def triton_type(self, constants: Variant) -> str:
        element = constants.get(self.element, self.element)
        if self.block:
            block, bits = [eval(size, dict(constants)) for size in self.block], re.findall(r"\d+", element)[0]
            return f"tensordesc<{element}{block},NVMMASharedLayout(128, {bits}, rank={len(block)})>"
        return f"{'*' * self.pointer}{element}"

    def promised_multiple(self, constants: Variant) -> int:
        return 1 if self.only_if_aligned and not constants["ALIGNED"] else self.multiple


@dataclass(frozen=True)
class Kernel:
    """One Triton kernel. Its launcher is the C++ struct named after the function: `my_kernel` gives `MyKernel`.

    arguments: the type of each run-time parameter, see Argument. A function takes any of them, in this order.
    variants: the constexpr parameters and compiler options of each cubin. One with `min_arch` is built from that
        architecture on, and one with `only_arch` for that alone; there it replaces any later variant with the same
        keys. One with `function` runs that Triton or Gluon function instead. HOPPER is supplied.
    keys: the constants by which C++ picks a variant.
    grid: up to three C++ expressions of the arguments, the variant's integer constants, `launch_arguments`
        (integers that the kernel does not get) and `multiprocessors`.
    """

    function: Any
    arguments: Mapping[str, str]
    variants: Sequence[Variant]
    keys: Sequence[str]
    grid: Sequence[str]
    launch_arguments: Sequence[str] = ()
    options: Mapping[str, Constant] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return str(self.function.__name__)

    @property
    def parsed_arguments(self) -> list[Argument]:
        return [Argument.parse(name, text) for name, text in self.arguments.items()]

    def key_of(self, variant: Variant) -> tuple[Constant, ...]:
        return tuple(variant[key] for key in self.keys)

    def variants_for(self, arch: int) -> list[Variant]:
        chosen: dict[tuple[Constant, ...], Variant] = {}
        for variant in self.variants:
            if arch >= int(variant.get("min_arch", 0)) and arch == variant.get("only_arch", arch):
                chosen.setdefault(self.key_of(variant), {"function": self.function, **variant, "HOPPER": arch >= 90})
        return list(chosen.values())
