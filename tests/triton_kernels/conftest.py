import os

# Triton reads this when it is imported and when each kernel is defined. No other test imports it in this process.
os.environ["TRITON_INTERPRET"] = "1"
