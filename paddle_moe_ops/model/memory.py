"""Refuses a model that cannot fit, since the system would kill the process without a word, minutes later."""

import re
from pathlib import Path

import paddle

from paddle_moe_ops._paddle import host

_MEMINFO = Path("/proc/meminfo")
# A container's limit, under the second and the first version of cgroups.
_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def available_bytes() -> int:
    """The most that the current device could give this process."""
    if host.is_gpu(paddle.get_device()):
        return paddle.device.cuda.get_device_properties().total_memory - paddle.device.cuda.memory_allocated()
    return host_bytes()


def host_bytes() -> int:
    kibibytes = re.findall(r"^(?:MemAvailable|SwapFree): *(\d+)", _MEMINFO.read_text(), re.MULTILINE)
    limits = [path.read_text().strip() for path in _LIMITS if path.exists()]
    return min([1024 * sum(map(int, kibibytes)), *(int(limit) for limit in limits if limit.isdigit())])


def require_memory(name: object, needed: int) -> None:
    if needed > (available := available_bytes()):
        raise MemoryError(
            f"{name}: the model needs at least {needed / 2**30:.1f} GiB but {paddle.get_device()} has "
            f"{available / 2**30:.1f} GiB available; `paddle-moe-ops quantize` shrinks it, a layer at a time"
        )
