"""The kernels that a job runs on a GPU, from CUPTI, whichever library launched them."""

from collections.abc import Callable
from typing import Any, NamedTuple


class DeviceProfile(NamedTuple):
    kernel_seconds: float
    launch_count: int


def profile_device(job: Callable[[], Any]) -> DeviceProfile:
    """Run `job` once under PyTorch's profiler. Copies and fills of memory count as kernels."""
    import torch
    from torch.profiler import DeviceType, ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        job()
        torch.cuda.synchronize()
    events = profiler.profiler.kineto_results.events()
    durations = [event.duration_ns() for event in events if event.device_type() == DeviceType.CUDA]
    return DeviceProfile(kernel_seconds=sum(durations) / 1e9, launch_count=len(durations))
