"""The warning for a kernel that fails."""


class KernelWarning(RuntimeWarning):
    """A kernel does not work on this machine, so portable code runs in its place."""
