"""What tells Paddle's versions apart."""

import sys

import paddle

PADDLE_2 = paddle.__version__.startswith("2.")
HAS_SOT = not PADDLE_2 or sys.version_info < (3, 12)  # else to_static always makes a full graph
