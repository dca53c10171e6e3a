"""The attention kernels, their scheduler and their launcher. `table` lists the kernels."""
