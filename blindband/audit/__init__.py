"""Black boxes held against a stack: functions, kernels and whole models."""
