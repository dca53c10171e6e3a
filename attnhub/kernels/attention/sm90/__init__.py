"""Attention kernels for Hopper, in Gluon."""
