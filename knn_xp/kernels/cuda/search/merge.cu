// Lists (parts, m, k) of the neighbours in each part of the rows, merged into the first part's.
#include "select.cuh"

extern "C" __global__ void __launch_bounds__(BLOCK)
merge(double* sums, long long* rows, int parts, int m, int k) {
  long long query = warp_in_grid();
  if (query >= m) return;
  Selection best(sums + query * k, rows + query * k, k, true);
  for (int start = k; start < parts * k; start += 32) {
    int item = min(start + LANE, parts * k - 1);
    long long at = ((long long)(item / k) * m + query) * k + item % k;
    best.offer({sums[at], (int)rows[at]}, start + LANE < parts * k);
  }
  best.flush();
}
