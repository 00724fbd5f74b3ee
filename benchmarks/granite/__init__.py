"""Whole-model benchmarks on Granite 3.1 1B-A400M, beside llama.cpp."""

from pathlib import Path

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXTS = Path(__file__).parent.with_name("texts")
