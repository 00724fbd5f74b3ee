"""The files in which some quantisers keep their config, instead of config.json or as well."""

from collections.abc import Sequence

from paddle_moe_ops.checkpoint.config import Config
from paddle_moe_ops.checkpoint.errors import CheckpointError

# For each: its quant_method, and how the names of that scheme's tensors may end.
SIDE_FILES = {"quantize_config.json": ("gptq", ".qweight"), "hf_quant_config.json": ("modelopt", ".weight_scale")}


class _Merged(Config):
    """A section of config.json, with the keys that only the side file has. A key that is read must agree."""

    def __init__(self, section: Config, side: Config, method: str) -> None:
        stated = {key: value for key, value in section.values.items() if value is not None}
        super().__init__(section.path if stated else side.path, {"quant_method": method} | side.values | stated)
        self._stated, self._section, self._side = stated, section, side

    def get(self, key: str) -> object:
        value, other = super().get(key), self._side.values.get(key)
        if other not in (None, value) and key != "quant_method":
            raise self._side.fault(key, f"the same as in {self._section.path.name}")
        return value

    def fault(self, key: str, wanted: str) -> CheckpointError:
        return (self._section if key in self._stated else self._side).fault(key, wanted)


def with_side_file(section: Config, tensors: Sequence[str]) -> Config:
    """`section` is the quantization_config. A file that is left over beside another scheme's tensors is passed over."""
    for name, (method, ending) in SIDE_FILES.items():
        path, stated = section.path.with_name(name), str(section.values.get("quant_method") or method)
        if stated.startswith(method) and path.exists() and any(tensor.endswith(ending) for tensor in tensors):
            side = Config.read(path)
            return _Merged(section, side.section("quantization") if "quantization" in side.values else side, method)
    return section
