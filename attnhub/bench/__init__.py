"""Measures backends: workloads, timing, tuning and plots."""
