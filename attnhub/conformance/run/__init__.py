"""Runs cases on backends, and judges the answers."""
