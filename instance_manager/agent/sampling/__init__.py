"""Measuring what each attempt uses of its GPUs, the CPUs and RAM."""
