"""Expert and tensor parallelism for `nn.MoE`, on paddle.distributed."""

from paddle_moe_ops.distributed.state import set_state_dicts, shard

__all__ = ["set_state_dicts", "shard"]
