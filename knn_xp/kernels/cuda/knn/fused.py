"""The CUDA implementation of `KNNKernel`. Sums of unweighted means have faster kernels."""

from knn_xp.backend import Array, Context
from knn_xp.kernels.contracts.knn import KNNRequest
from knn_xp.kernels.cuda.knn import means, rules


def supports_request(request: KNNRequest, ctx: Context) -> bool:
    if request.is_sum_of_unweighted_means:
        return means.supports_request(request, ctx)
    return rules.supports_request(request, ctx)


def compute_sums(request: KNNRequest, ctx: Context) -> Array:
    if request.is_sum_of_unweighted_means:
        return means.compute_sums(request, ctx)
    return rules.compute_sums(request, ctx)
