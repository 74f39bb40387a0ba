// Keys that sort each segment of `size` rows (a multiple of 32) along its widest column.
// They decide only how well the tree prunes, so a sample of 32 rows may choose the column.
#include "warp.cuh"

extern "C" __global__ void __launch_bounds__(BLOCK)
split(const REAL* X, const int* order, unsigned long long* keys, int n, int p, long long size) {
  long long at = THREAD_IN_GRID, segment = at / size, start = segment * size;
  if (at - LANE >= n) return;
  const REAL* sample = X + (long long)order[start + min(size, n - start) * LANE / 32] * p;
  double widest = -1, origin = 0;
  int chosen = 0;
  for (int c = 0; c < p; c++) {
    double low = over_warp(sample[c], [](double a, double b) { return fmin(a, b); });
    double high = over_warp(sample[c], [](double a, double b) { return fmax(a, b); });
    if (high - low > widest) widest = high - low, origin = low, chosen = c;
  }
  if (at >= n) return;
  // The bits of a double sort as it does once a positive one has its sign flipped, and a negative
  // one every bit. The leading 38 fit below the segment's number.
  long long bits = __double_as_longlong(X[(long long)order[at] * p + chosen] - origin);
  unsigned long long sortable = bits < 0 ? ~bits : bits | 1ULL << 63;
  keys[at] = (unsigned long long)segment << 38 | sortable >> 26;
}
