"""Expert and tensor parallelism for `nn.MoE`, on paddle.distributed."""

from paddle_moe_ops.distributed.state import set_state_dicts, shard
from paddle_moe_ops.distributed.training import clip_grad_norm_, prepare_training

__all__ = ["clip_grad_norm_", "prepare_training", "set_state_dicts", "shard"]
