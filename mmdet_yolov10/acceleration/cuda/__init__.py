"""CUDA graphs. Each is compared with eager execution before its first use."""
