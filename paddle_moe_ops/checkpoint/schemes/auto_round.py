"""AutoRound, whose integers are stored as GPTQ's or as AWQ's."""

from collections.abc import Sequence

from paddle_moe_ops.checkpoint.config import Config
from paddle_moe_ops.checkpoint.schemes.awq import Awq, require_four_bits
from paddle_moe_ops.checkpoint.schemes.gptq import Gptq, overrides
from paddle_moe_ops.checkpoint.schemes.linear import Setting
from paddle_moe_ops.checkpoint.schemes.words import read_bits, read_group_size

_AWQ = 0
# By packing_format: the version of GPTQ.
_PACKINGS = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq", "auto"), 1),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), 2),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), _AWQ),
}


def settings(section: Config, model: Config) -> Sequence[Setting]:
    section.refuse("rotation_config", "rotation_configs", "hadamard_config")
    layers = [section, *overrides(section.section("extra_config"))]
    for keys in layers:
        keys.text("data_type", "int", ("int", "int_sym", "int_asym"))
        keys.refuse("super_bits", "super_group_size")
    version = _PACKINGS[section.text("packing_format", "auto_round:auto_gptq", _PACKINGS)]
    usual = Gptq(read_bits(section, "bits"), read_group_size(section), True, version).overridden(section)
    found = [usual.overridden(keys) for keys in layers]
    if version != _AWQ:
        return found
    for keys in layers:
        require_four_bits(keys)
    return [Awq(setting.group_size, setting.symmetric) for setting in found]
