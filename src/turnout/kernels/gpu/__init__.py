"""The Triton kernels. Nothing imports them until the `triton` back end runs."""
