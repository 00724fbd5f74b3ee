"""What `quantize` does with a text: its windows, the survey for a budget, calibration and trained scales."""
