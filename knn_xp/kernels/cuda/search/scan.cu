// Neighbours in many sets of rows. A warp takes one query, one part of the rows and every
// `runs`-th member of the batch; it writes lists (parts, batch, m, k), or resumes them.
#include "scan.cuh"

extern "C" __global__ void __launch_bounds__(BLOCK, 3)
scan(const double* exact, const float* rounded, const double* queries, const float* rounded_queries,
     double* sums, long long* rows, int batch, int n, int p, int stride, int first, int m,
     int shared_queries, int k, int runs, int parts) {
  long long warp = warp_in_grid();
  int query = warp % m, part = warp / m % parts, run = warp / m / parts;
  Scanner scanner;
  for (long long base = 0; base < batch; base += runs) {
    __syncthreads();  // warps that read the same rows together find them in the cache
    long long member = base + run, list = (((long long)part * batch + member) * m + query) * k;
    if (run >= runs || member >= batch) continue;
    RowSet X = {exact + member * n * p, rounded + member * p * stride, n, p, stride, first, part,
                parts};
    long long at = ((shared_queries ? 0 : member) * m + query) * p;
    scanner.find(sums + list, rows + list, k, first > 0, X, {queries + at, rounded_queries + at});
  }
}
