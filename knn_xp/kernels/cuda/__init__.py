"""CUDA kernels, launched through CuPy. Each subpackage holds one operation's sources."""
