"""All that knows Paddle's version, its private names or its stack, and tensors to and from NumPy."""

import warnings

# On import, Paddle advises installing ccache. Running our operators compiles nothing.
warnings.filterwarnings("ignore", "No ccache found", UserWarning, r"paddle\.utils\.cpp_extension")
