// The definition of distance, and the order of neighbours.
#include "warp.cuh"

constexpr int NO_ROW = 0x7fffffff;

// A sum after one more column. The launcher turns fused multiply-add off.
INLINE double add_column(double sum, double difference) {
  if (POWER == 2) return sum + difference * difference;
  if (POWER == 1) return sum + fabs(difference);
  if (POWER == INF) return fabs(difference) > sum ? fabs(difference) : sum;
  return sum + pow(fabs(difference), (double)POWER);
}

template <class Real> INLINE double exact_sum(const double* query, const Real* row, int p) {
  double sum = 0;
#pragma unroll 4
  for (int c = 0; c < p; c++) sum = add_column(sum, query[c] - row[c]);
  return sum;
}

struct Neighbour {
  double sum;
  int row;

  INLINE bool operator<(Neighbour other) const {
    // Sums order as their bits do, and most cards compare integers far faster than doubles.
    long long own = __double_as_longlong(sum), theirs = __double_as_longlong(other.sum);
    return (own < theirs) | ((own == theirs) & (row < other.row));
  }
};

INLINE Neighbour nobody() { return {INF, NO_ROW}; }
