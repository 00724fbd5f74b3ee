"""`python -m paddle_moe_ops` is the `paddle-moe-ops` command."""

import sys

from paddle_moe_ops.cli import main

sys.exit(main())
