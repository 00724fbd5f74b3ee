"""The layers that the benchmarks run."""

from typing import NamedTuple


class Shape(NamedTuple):
    name: str
    hidden: int
    intermediate: int
    experts: int
    top_k: int

    @property
    def expert_weights(self) -> int:
        return 3 * self.hidden * self.intermediate


ERNIE_21B = Shape("ERNIE-21B", 2560, 1536, 64, 6)
ERNIE_300B = Shape("ERNIE-300B", 8192, 3584, 64, 8)
QWEN3_30B = Shape("Qwen3-30B", 2048, 768, 128, 8)
MIXTRAL = Shape("Mixtral", 4096, 14336, 8, 2)
DEEPSEEK_V3 = Shape("DeepSeek-V3", 7168, 2048, 256, 8)
GPT_OSS = Shape("gpt-oss", 2880, 2880, 32, 4)
GRANITE = Shape("Granite", 1024, 512, 32, 8)
ERNIE_300B_EIGHTH = Shape("ERNIE-300B/8", 8192, 448, 64, 8)  # one rank of eight in tensor parallelism
