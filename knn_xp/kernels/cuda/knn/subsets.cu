// Each resample's k neighbours among one order of all rows. A thread takes one query, from `first`
// to `last`, and one resample. The arrays are those of resample_ranks.py.
#include "warp.cuh"

extern "C" __global__ void __launch_bounds__(BLOCK)
subsets(const COUNT* counts, const long long* order, int* ranks, long long first, long long last,
        long long m, long long batch, int width, int k) {
  long long query = first + THREAD_IN_GRID / batch, member = THREAD_IN_GRID % batch;
  if (query >= last) return;
  order += query * width, ranks += query * batch + member;
  int seen = 0;
  for (int rank = 0; rank < width && seen < k; rank++)
    for (int copies = counts[order[rank] * batch + member]; copies && seen < k; copies--)
      ranks[seen++ * m * batch] = rank;
  while (seen < k) ranks[seen++ * m * batch] = width;
}
