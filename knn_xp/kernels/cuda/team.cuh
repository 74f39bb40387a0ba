// The neighbouring threads of a warp that share the rows of one small job. Each member of a batch
// starts a `step` further into an array, which is 0 if all members share it.
#include "warp.cuh"

struct Team {
  long long job;  // spare teams repeat the last one, since every lane must take part in a shuffle
  int size, rank;
  bool leads;

  INLINE Team(long long jobs, int size) : size(size), rank(threadIdx.x % size) {
    job = min(THREAD_IN_GRID / size, jobs - 1);
    leads = THREAD_IN_GRID == job * size;
  }

  INLINE double total(double value) const {
    return over_warp(value, [](double a, double b) { return a + b; }, size);
  }
};
