"""The order in which kernels run, the memory that they use, and what each waits for."""
