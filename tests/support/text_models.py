"""Whole models, tiny and random, with tokenizers and chat templates."""

import io
import json

import numpy as np
import pytest

from tests.support import checkpoints
from tests.support.tensors import rounded

SIZE, EXPERTS, LAYERS, CONTEXT = 64, 4, 3, 256
CONTROLS = ("<s>", "</s>", "<|user|>", "<|assistant|>", "<think>")  # the last three are not marked as special
START, END, USER, ASSISTANT, THINK = range(256, 261)
VOCABULARY = 264  # padded, as real models' are
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<|assistant|>' if message.role == 'assistant' else '<|user|>' }}{{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
TEXT = "".join(f"Line {n * n}: the quick brown fox, 敏捷的狐狸, jumps over {n} lazy dogs.\n" for n in range(12))
_COMMON = {
    "hidden_size": SIZE,
    "intermediate_size": SIZE,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": CONTEXT,
    "tie_word_embeddings": False,
}


def save_tokenizer(folder, template=TEMPLATE):
    """A token for each byte. A text starts with <s>."""
    tokenizers = pytest.importorskip("tokenizers")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(CONTROLS[:2]))
    tokenizer.add_tokens(list(CONTROLS[2:]))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
    tokenizer.enable_truncation(20)  # as some are saved, by accident
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def save_sentencepiece(folder):
    """As ERNIE has it: some control tokens are in the model, and others were added after it."""
    model = io.BytesIO()
    pytest.importorskip("sentencepiece").SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=330,
        byte_fallback=True,
        user_defined_symbols=["<|user|>"],
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "added_tokens.json").write_text(json.dumps({"<|assistant|>": 330}))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "sep_token": "<|user|>", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def save_granite(folder, **settings):
    return save_tokenizer(save_granite_weights(folder, **settings))


def save_granite_weights(folder, layers=LAYERS, **settings):
    shapes = {}
    for layer in range(layers):
        block = f"model.layers.{layer}.block_sparse_moe"
        shapes[f"{block}.router.layer"] = (EXPERTS, SIZE)
        shapes[f"{block}.input_linear"] = (EXPERTS, 2 * SIZE, SIZE)
        shapes[f"{block}.output_linear"] = (EXPERTS, SIZE, SIZE)
    config = {"model_type": "granitemoe", "num_local_experts": EXPERTS, "num_experts_per_tok": 2}
    return _save(folder, shapes, config | {"num_hidden_layers": layers} | settings)


def save_ernie(folder):
    """Its first layer is dense, and the others have a shared expert."""
    mlps = ["model.layers.0.mlp"]
    shapes = {f"model.layers.{layer}.mlp.gate": (EXPERTS, SIZE) for layer in range(1, LAYERS)}
    for layer in range(1, LAYERS):
        experts = ["shared_experts", *(f"experts.{e}" for e in range(EXPERTS))]
        mlps += [f"model.layers.{layer}.mlp.{expert}" for expert in experts]
    shapes |= {f"{mlp}.{name}_proj": (SIZE, SIZE) for mlp in mlps for name in ("gate", "up", "down")}
    config = {"model_type": "ernie4_5_moe", "num_hidden_layers": LAYERS, "vocab_size": 336, "moe_use_aux_free": False}
    config |= {"moe_intermediate_size": SIZE, "moe_num_experts": EXPERTS, "moe_k": 2, "moe_num_shared_experts": 1}
    return save_sentencepiece(_save(folder, shapes, config | {"moe_layer_start_index": 1}))


def _save(folder, shapes, config):
    config = _COMMON | config
    shapes |= dict.fromkeys(("model.embed_tokens", "lm_head"), (config["vocab_size"], SIZE)) | {"model.norm": (SIZE,)}
    for layer in range(config["num_hidden_layers"]):
        for name, rows in {"q": SIZE, "k": SIZE // 2, "v": SIZE // 2, "o": SIZE}.items():
            shapes[f"model.layers.{layer}.self_attn.{name}_proj"] = (rows, SIZE)
        shapes |= {f"model.layers.{layer}.{name}_layernorm": (SIZE,) for name in ("input", "post_attention")}
    generator = np.random.default_rng(0)
    tensors = {
        f"{name}.weight": rounded(generator.normal(len(shape) == 1, 0.15, shape), "bfloat16")
        for name, shape in shapes.items()
    }
    return checkpoints.save(folder, tensors, config, sharded=False)


def chat(monkeypatch, folder, lines, *options, typed=False):
    stdin = io.StringIO(lines)
    stdin.isatty = lambda: typed
    monkeypatch.setattr("sys.stdin", stdin)
    return checkpoints.command("chat", folder, *options)
