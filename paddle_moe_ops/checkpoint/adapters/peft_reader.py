"""Reads PEFT's LoRA files."""

import re
from collections.abc import Iterator
from pathlib import Path

from paddle_moe_ops.checkpoint.adapters.names import HEAD, W1, W2, our_name, stacked_naming
from paddle_moe_ops.checkpoint.adapters.update import Factors, Found, Update, paired, refuse_other_options, scale_of
from paddle_moe_ops.checkpoint.config import Config
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.reader import Checkpoint
from paddle_moe_ops.checkpoint.tensor_file import TensorFile

SETTINGS, TENSORS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
INNER = ".base_layer"  # PEFT wraps a module once for each parameter; this marks the first of two
_HARMLESS = (
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),  # the tensors show these
    *("lora_dropout", "eva_config", "ensure_weight_tying"),  # for training
    *("megatron_core", "qalora_group_size"),  # set by default, for options that are refused
)
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")  # the others rewrite the model's own weights


class PeftReader:
    def __init__(self, folder: Path, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._config = config = Config.read(folder / SETTINGS)
        config.text("peft_type", among=["LORA"])
        config.text("task_type", "CAUSAL_LM", ["CAUSAL_LM"])
        config.text("bias", "none", ["none"])
        if config.get("init_lora_weights") not in _PLAIN_STARTS:
            raise config.fault("init_lora_weights", "a start that leaves the model's own weights unchanged")
        self._rank, self._alpha = config.integer("r", 8), config.number("lora_alpha", 8)
        self._ranks, self._alphas = config.section("rank_pattern"), config.section("alpha_pattern")
        self._rslora, self._parameters = config.flag("use_rslora", False), config.texts("target_parameters")
        refuse_other_options(config, _HARMLESS)
        file = TensorFile(folder / TENSORS)
        entries = {name: file.entry(name) for name in file.names}
        self.head = entries.pop(f"{PREFIX}{HEAD}{INNER}.weight", None)  # saved whole beside its adapter
        self._factors = list(paired(entries.values(), rf"(?:{re.escape(PREFIX)})?(.+)\.lora_([AB])\.weight"))

    def updates(self) -> Iterator[Found]:
        named = [(self._matrix(factors), factors) for factors in self._factors]
        shapes = [self._stack_shape(name) for name, _ in named]
        stacks = [(factors, shape) for (_, factors), shape in zip(named, shapes, strict=True) if shape]
        swapped = bool(stacks) and self._is_swapped(stacks)
        for (name, (_, a, b, entry)), shape in zip(named, shapes, strict=True):
            pattern = _first_match(self._ranks, name)
            rank = self._rank if pattern is None else self._ranks.integer(pattern)
            pattern = _first_match(self._alphas, name)
            alpha = self._alpha if pattern is None else self._alphas.number(pattern, self._alpha)
            experts = shape[0] if shape else 1
            if not (a.ndim == b.ndim == 2 and len(a) == b.shape[1] == experts * rank):
                wanted = f"rank {rank}" + (f" for each of the model's {experts} experts" if shape else "")
                raise entry.fault(f"and its B have shapes {list(a.shape)} and {list(b.shape)}, which is not {wanted}")
            if shape:  # rank j of expert e is row e * rank + j of A, but column j * experts + e of B
                a, b = a.reshape(experts, rank, -1), b.reshape(-1, rank, experts).transpose(2, 0, 1)
            left, right = (b, a) if shape and swapped else (a.swapaxes(-1, -2), b.swapaxes(-1, -2))
            yield Found(name, Update(left, right, scale_of(self._config, alpha, rank, self._rslora)), entry)

    def _matrix(self, factors: Factors) -> str:
        """The name by which PEFT knows what is adapted. Keys name only the module."""
        module = factors.module.removesuffix(INNER)
        if not module.endswith(".experts"):
            is_parameter = self._is_target(f"{module}.weight") or module.endswith(("input_linear", "output_linear"))
            return f"{factors.module}.weight" if is_parameter else factors.module
        targets = [name for name in (f"{module}.gate_up_proj", f"{module}.down_proj") if self._is_target(name)]
        wrappers = [f"{module}{INNER}", module][-len(targets) :]
        present = {each.module for each in self._factors if each.module.removesuffix(INNER) == module}
        if not targets or present != set(wrappers):
            raise factors.entry.fault(
                f"could belong to gate_up_proj or to down_proj: these experts have {len(present)} adapters, and "
                f"target_parameters names {len(targets)} of the two"
            )
        return targets[wrappers.index(factors.module)]

    def _is_target(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{target}") for target in self._parameters)

    def _stack_shape(self, name: str) -> tuple[int, int, int] | None:
        shapes = zip((W1, W2), self._checkpoint.expert_shapes.values(), strict=True)
        return next((shape for stack, shape in shapes if our_name(name).endswith(stack)), None)

    def _is_swapped(self, stacks: list[tuple[Factors, tuple[int, int, int]]]) -> bool:
        """Whether A is on the side of the outputs, as some releases have it. Only oblong matrices show that."""
        config = self._config
        if config.section("auto_mapping").get("unsloth_fixed"):
            raise CheckpointError(
                config.path,
                "is Unsloth's, whose stacked adapters have had two orders that look alike; if PEFT itself gives the "
                "right results with this one, remove auto_mapping.unsloth_fixed",
            )
        for factors, (_, inputs, outputs) in stacks:
            if inputs != outputs:
                return (len(factors.b), factors.a.shape[-1]) == (inputs, outputs)
        if not (release := re.fullmatch(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", str(config.get("peft_version")))):
            raise config.fault("peft_version", "the release that wrote it, as square experts fit both of its layouts")
        version = tuple(map(int, release.groups()))
        out_first = stacked_naming(self._checkpoint.model_type).experts_out_first
        return version == (0, 19, 0) or (version < (0, 19, 0) and out_first)


def _first_match(patterns: Config, name: str) -> str | None:
    for pattern in patterns.values:
        try:
            if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", name):
                return pattern
        except re.error as error:
            raise CheckpointError(patterns.path, f"{pattern!r} is not a regular expression ({error})") from error
    return None
