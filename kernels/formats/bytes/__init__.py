"""w8a8 and fp8 have no records. Their words are int8 or finite e4m3fn [strips * 32][K], their columns the scales."""
