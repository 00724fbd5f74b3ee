"""Imported before Paddle, which on import advises installing ccache. Running our operators compiles nothing."""

import warnings

warnings.filterwarnings("ignore", "No ccache found", UserWarning, r"paddle\.utils\.cpp_extension")
