"""Trains a model's adapters. A step depends only on its number and on the tensors that `state` gives."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops.model.decoder import Decoder
from paddle_moe_ops.model.tuning.examples import Example
from paddle_moe_ops.model.tuning.loss import mean_loss

_WARMUP = 0.05  # the share of the steps over which the rate rises; it then falls to zero
_LARGEST_NORM = 1.0  # of a step's gradient


class Recipe(NamedTuple):
    """The options that shape the result, by their names in the command."""

    rank: int
    alpha: float
    attention: bool
    epochs: int
    learning_rate: float
    batch_size: int
    accumulate: int
    seed: int


class Trainer:
    """Making one gives the model its adapters."""

    def __init__(self, model: Decoder, examples: Sequence[Example], recipe: Recipe, recomputing: bool) -> None:
        self._model, self._examples, self._recipe, self._recomputing = model, examples, recipe, recomputing
        self._step_size = recipe.batch_size * recipe.accumulate
        self.steps_an_epoch = math.ceil(len(examples) / self._step_size)
        self.steps = recipe.epochs * self.steps_an_epoch
        paddle.seed(recipe.seed)
        model.add_lora(recipe.rank, recipe.alpha, attention=recipe.attention)
        self.factors = {name: factor for name, factor in model.named_parameters() if not factor.stop_gradient}
        clip = paddle.nn.ClipGradByGlobalNorm(_LARGEST_NORM)
        self._optimizer = paddle.optimizer.Adam(parameters=list(self.factors.values()), grad_clip=clip)

    def step(self, number: int) -> float:
        """Counted from 0. Returns the loss of its examples before it."""
        recipe, (epoch, place) = self._recipe, divmod(number, self.steps_an_epoch)
        order = np.random.default_rng([recipe.seed, epoch]).permutation(len(self._examples))
        chosen = [self._examples[index] for index in order[place * self._step_size :][: self._step_size]]
        loss = mean_loss(self._model, chosen, recipe.batch_size, True, self._recomputing)
        gradients = paddle.add_n([factor.grad.sum() for factor in self.factors.values()])
        if not math.isfinite(loss + gradients.item()):
            cause = "lower --learning-rate, or avoid float16"
            raise FloatingPointError(f"the loss or its gradient is NaN or infinite in step {number + 1}; {cause}")
        warmup = math.ceil(_WARMUP * self.steps)
        share = min((number + 1) / warmup, (self.steps - number) / (self.steps - warmup + 1))
        self._optimizer.set_lr(recipe.learning_rate * share)
        self._optimizer.step()
        self._optimizer.clear_grad()
        return loss

    def state(self) -> dict[str, np.ndarray]:
        """The adapters, and Adam's tensors under their names: Paddle's own depend on what else the process has made."""
        names = {factor.name: name for name, factor in self.factors.items()}
        tensors = dict(self.factors)
        for key, tensor in self._optimizer.state_dict().items():
            owner = key
            while owner and owner not in names:
                owner = owner.rpartition("_")[0]
            tensors[f"{names[owner]}/{key.removeprefix(owner)}"] = tensor
        return {name: host.as_array(tensor) for name, tensor in tensors.items()}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        moments = {}
        for key, values in state.items():
            name, _, suffix = key.partition("/")
            if suffix:
                moments[self.factors[name].name + suffix] = paddle.to_tensor(np.array(values))
            else:
                host.fill(self.factors[name], np.array(values))
        self._optimizer.set_state_dict(moments)
