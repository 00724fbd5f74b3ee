"""What a checkpoint's config says of its decoder, checked."""

import copy
import math

from paddle_moe_ops.checkpoint.config import Config
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.limits import Limit, only, refuse_overrides
from paddle_moe_ops.checkpoint.reader import Checkpoint
from paddle_moe_ops.model.architectures import ARCHITECTURES, FULL, LINEAR, PLAIN, SLIDING
from paddle_moe_ops.model.delta import DeltaSizes
from paddle_moe_ops.model.frequencies import Frequencies, positive
from paddle_moe_ops.model.latent import LatentSizes
from paddle_moe_ops.model.parts import ACTIVATIONS
from paddle_moe_ops.model.positions import Rotary

_GENERATION_CONFIG = "generation_config.json"
_LIMITS = (
    only("attention_dropout", 0, training_only=True),
    only("attention_probs_dropout_prob", 0, training_only=True),
    only("hidden_dropout_prob", 0, training_only=True),
    Limit("attn_type_list", "all ones", lambda kinds, _: isinstance(kinds, list) and all(kind == 1 for kind in kinds)),
)


class Description:
    def __init__(self, checkpoint: Checkpoint) -> None:
        stated, family = checkpoint.config, checkpoint.family.name
        if checkpoint.model_type not in ARCHITECTURES:
            raise CheckpointError(
                stated.path, f"{family}'s attention is not supported; MoE.from_pretrained loads its MoE blocks alone"
            )
        self.row = row = ARCHITECTURES[checkpoint.model_type]
        fixed = {key: value for key, value in (PLAIN | dict(row.always)).items() if key not in row.reads}
        for limit in (*_LIMITS, *(only(key, value) for key, value in fixed.items())):
            limit.check(stated, checkpoint.settings, family)
        config = copy.copy(stated)
        config.values = {**row.reads, **stated.values, **fixed}

        self.vocab_size, self.hidden_size = config.integer("vocab_size"), config.integer("hidden_size")
        self.epsilon = positive(config, "rms_norm_eps", row.reads["rms_norm_eps"])
        self.tied = config.flag("tie_word_embeddings", False) or config.top.flag("tie_word_embeddings", False)
        self.embedding_multiplier = config.number("embedding_multiplier", 1.0)
        self.residual_multiplier = config.number("residual_multiplier", 1.0)
        self.logits_scaling = positive(config, "logits_scaling", 1.0)
        has_dense_layers = len(checkpoint.moe_layers) < checkpoint.num_layers
        self.dense_width = config.integer("intermediate_size") if has_dense_layers else 0
        self.layer_types = self._read_layer_types(config, checkpoint.num_layers)
        self.window = config.integer("sliding_window") if SLIDING in self.layer_types else 0
        self.delta = _delta_sizes(config) if LINEAR in self.layer_types else None
        self.activation = ACTIVATIONS["silu"]  # of the dense layers and the delta rule's convolution
        if has_dense_layers or self.delta:
            if checkpoint.settings["activation"] not in ACTIVATIONS:
                raise config.fault("hidden_act", "silu, relu or a kind of gelu, outside the MoE blocks")
            self.activation = ACTIVATIONS[checkpoint.settings["activation"]]
        self._read_attention(config)
        refuse_overrides(config)

    def _read_layer_types(self, config: Config, layers: int) -> list[str]:
        usual, listed = [self.row.layer_type(config, layer) for layer in range(layers)], config.get("layer_types")
        if listed is None or listed == usual:
            return usual
        if not self.row.reads_layer_types:
            raise config.fault("layer_types", "absent, or what the other keys imply")
        known = (FULL, SLIDING if "sliding_window" in self.row.reads else LINEAR)
        if not isinstance(listed, list) or len(listed) != layers or any(kind not in known for kind in listed):
            raise config.fault("layer_types", f"a list of {' or '.join(known)} for each of the {layers} layers")
        return listed

    def _read_attention(self, config: Config) -> None:
        self.heads = config.integer("num_attention_heads")
        self.kv_heads = config.integer("num_key_value_heads", self.heads)
        self.latent = _latent_sizes(config) if "kv_lora_rank" in self.row.reads else None
        if self.latent and self.kv_heads != self.heads:
            raise config.fault("num_key_value_heads", "the same as num_attention_heads, for latent attention")
        if self.heads % self.kv_heads:
            raise config.fault("num_key_value_heads", f"a divisor of num_attention_heads, which is {self.heads}")
        self.input_bias = config.flag("attention_bias", False) or config.flag("qkv_bias", False)
        self.output_bias = config.flag("attention_bias", False) and self.row.output_bias
        self.qk_norm = config.text("qk_norm_type") if config.flag("use_qk_norm", False) else None
        self.gated = config.flag("attn_output_gate", False)
        self.clip = None if config.get("clip_qkv") is None else positive(config, "clip_qkv", math.nan)

        unturned = self.latent.unturned if self.latent else 0
        turnable = self.latent.turned if self.latent else config.integer("head_dim", self.hidden_size // self.heads)
        self.head_dim = unturned + turnable
        frequencies = Frequencies(config, self.row, turnable)
        self.context_length = frequencies.context_length
        scale = positive(config, "attention_multiplier", self.head_dim**-0.5)
        self.rotary = Rotary.of(
            self.head_dim,
            range(unturned, unturned + 2 * len(frequencies.values)),
            frequencies.values,
            config.flag("rope_interleave", False),
            frequencies.amplitude,
            scale * (frequencies.latent_scale if self.latent else 1.0),
        )


def read_end_tokens(checkpoint: Checkpoint) -> tuple[int, ...]:
    """Those of generation_config.json, which often lists more, and of config.json."""
    configs, tokens = [checkpoint.config.top, checkpoint.config], []
    if (path := checkpoint.source.path(_GENERATION_CONFIG)).exists():
        configs.insert(0, Config.read(path))
    for config in configs:
        stated = config.get("eos_token_id")
        tokens += [stated] if type(stated) is int else config.integers("eos_token_id")
    return tuple(dict.fromkeys(tokens))


def _latent_sizes(config: Config) -> LatentSizes:
    return LatentSizes(
        0 if config.get("q_lora_rank") is None else config.integer("q_lora_rank"),
        config.integer("kv_lora_rank"),
        config.integer("qk_nope_head_dim", 128),
        config.integer("qk_rope_head_dim", 64),
        config.integer("v_head_dim", 128),
    )


def _delta_sizes(config: Config) -> DeltaSizes:
    sizes = DeltaSizes(
        config.integer("linear_num_key_heads", 16),
        config.integer("linear_num_value_heads", 32),
        config.integer("linear_key_head_dim", 128),
        config.integer("linear_value_head_dim", 128),
        config.integer("linear_conv_kernel_dim", 4, lowest=2),
    )
    if sizes.value_heads % sizes.key_heads:
        raise config.fault("linear_num_value_heads", "a multiple of linear_num_key_heads")
    return sizes
