// Philox4x32-10, as backend/philox.py defines it. A thread draws one pair of one replicate.
#include "warp.cuh"

INLINE double unit(unsigned high, unsigned low) {
  return ((double)((unsigned long long)high << 20 | low >> 12) + 0.5) * 0x1p-52;
}

extern "C" __global__ void __launch_bounds__(BLOCK)
draw(const long long* replicates, double* values, long long count, long long size, unsigned key0,
     unsigned key1, unsigned stream, int normal, double shift, double scale) {
  long long pairs = (size + 1) / 2, member = THREAD_IN_GRID / pairs, pair = THREAD_IN_GRID % pairs;
  if (member >= count) return;
  unsigned a = pair, b = stream, c = replicates[member], d = replicates[member] >> 32;
#pragma unroll
  for (int round = 0; round < 10; round++, key0 += 0x9E3779B9, key1 += 0xBB67AE85) {
    unsigned long long left = a * 0xD2511F53ULL, right = c * 0xCD9E8D57ULL;
    a = right >> 32 ^ b ^ key0, b = right, c = left >> 32 ^ d ^ key1, d = left;
  }
  double first = unit(a, b), second = unit(c, d);
  if (normal) {
    double radius = sqrt(-2 * log(first));
    sincospi(2 * second, &second, &first);
    first *= radius, second *= radius;
  }
  values[member * size + 2 * pair] = shift + scale * first;
  if (2 * pair + 1 < size) values[member * size + 2 * pair + 1] = shift + scale * second;
}
