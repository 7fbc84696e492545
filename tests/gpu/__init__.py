"""The CUDA code, on the test doubles."""
