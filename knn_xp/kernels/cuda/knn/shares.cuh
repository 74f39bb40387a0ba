// The mean of the k nearest rows, when rows tied at the k-th distance share the weight left.
#include "neighbour.cuh"

// A set of rows: how many there are, and their sums of y and of the noise variance.
struct Rows {
  int count = 0;
  double y = 0, variance = 0;

  INLINE void add(Rows other) { count += other.count, y += other.y, variance += other.variance; }
};

// k times the mean, and k * k times its variance. For a noise variance of 1 the latter is k plus
// `unit_change`.
struct Mean {
  double y, variance, unit_change;
};

// From the rows nearer than the k-th, and those as near.
INLINE Mean shared_mean(Rows inside, Rows tied, int k) {
  double left = k - inside.count, share = left / tied.count;
  return {inside.y + share * tied.y, inside.variance + share * share * tied.variance,
          left * (share - 1)};
}
