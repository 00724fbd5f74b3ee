"""What cannot be run is refused by name, from the config alone."""

import json
import re

import pytest

import paddle_moe_ops as pmo
from tests.checkpoint.schemes.small_qwen import CONFIG
from tests.support.checkpoints import INDEX, failure

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = GPTQ | {"quant_method": "awq"}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round"}
MODELOPT = {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"}


def compressed(format="pack-quantized", **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 32} | weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"first": group}}


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"quant_method": "bitsandbytes"}, 'quant_method is "bitsandbytes" but must be one of fp8, mxfp4, compressed'),
        (GPTQ | {"bits": 3}, "bits is 3 but must be 4 or 8"),
        (GPTQ | {"group_size": 0}, "group_size is 0"),
        (GPTQ | {"dynamic": {"+:down": {"bits": 2}}}, "dynamic.+:down.bits is 2"),
        (GPTQ | {"checkpoint_format": "marlin"}, 'checkpoint_format is "marlin"'),
        (GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, 'format is "gptq_v2" but must be the same'),
        (GPTQ | {"pack_dtype": "int16"}, 'pack_dtype is "int16"'),
        (GPTQ | {"rotation": "hadamard"}, 'rotation is "hadamard"'),
        (GPTQ | {"adapter": {"name": "lora"}}, "adapter is"),
        (AWQ | {"version": "gemv"}, 'version is "gemv"'),
        (AWQ | {"backend": "llm-awq"}, 'backend is "llm-awq"'),
        (AWQ | {"bits": 8}, "bits is 8 but must be 4"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, 'data_type is "mx_fp"'),
        (AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, "packing_format is"),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"bits": 2}}}, "extra_config.lm_head.bits is 2"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config is"),
        (MODELOPT | {"quant_algo": "NVFP4_AWQ"}, 'quant_algo is "NVFP4_AWQ"'),
        (MODELOPT | {"group_size": 32}, "group_size is 32 but must be 16"),
        (MODELOPT | {"quant_algo": "MIXED_PRECISION"}, "quantized_layers is null"),
        (compressed("marlin-24"), 'format is "marlin-24"'),
        (compressed(num_bits=3), "num_bits is 3"),
        (compressed(type="float"), 'type is "float" but must be one of int'),
        (compressed(strategy="token"), 'strategy is "token"'),
        (compressed(strategy="block"), "block_structure is null"),
        (compressed("float-quantized", type="float"), "num_bits is 4 but must be 8"),
        (compressed("nvfp4-pack-quantized", type="float"), "group_size is 32 but must be 16"),
        (compressed("mxfp4-pack-quantized", type="float", symmetric=False), "symmetric is false"),
        (compressed("mxfp4-pack-quantized", type="float", actorder="group"), 'actorder is "group"'),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config is"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format is"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size is [128]"),
        ({"quant_method": "fp8", "expert_dtype": "fp6"}, 'expert_dtype is "fp6"'),
    ],
)
def test_no_shard_is_opened(tmp_path, capsys, keys, message):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": keys}))
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": "absent.safetensors"}}))
    with pytest.raises(ValueError, match=rf"config.json: quantization_config\.\S*{re.escape(message)}"):
        pmo.load(tmp_path)
    assert message in failure(capsys, "info", tmp_path)


def test_keep_quantized_is_a_flag(tmp_path):
    with pytest.raises(TypeError, match="keep_quantized is 'yes'"):
        pmo.nn.MoE.from_pretrained(tmp_path, 0, keep_quantized="yes")
