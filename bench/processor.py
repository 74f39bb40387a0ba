"""What processor the figures come from."""

from llvmlite import binding

_VECTORS = ["ssse3", "avx2", "fma", "avxvnni", "avx512f", "avx512bw", "avx512vnni", "neon", "sve"]


def vector_instructions() -> list[str]:
    features = binding.get_host_cpu_features()
    return [name for name in _VECTORS if features.get(name)]


def description() -> str:
    return f"Processor: {binding.get_host_cpu_name()}, with {', '.join(vector_instructions())}"
