// A warp finds one query's neighbours. Float32 sums rule out most rows; the rest get exact ones.
//
// Rows and queries are taken from a centre and rounded to float32, with u = 2^-24. For a row at
// distance d from a query q, that moves their difference by at most u (d + 2|q|) in the metric's own
// norm, and by 2^-125 a column where values underflow. The float32 sum then errs by a factor of at
// most 1 + (p + 3) 2u. Other powers are filtered by the largest difference, which d exceeds too.
#include "select.cuh"

// Rows that a warp filters at once: four to a lane, which share each load of the query.
constexpr int SPAN = 128;

struct alignas(16) FourRows {
  float value[4];
};

// `n` rows, numbered from `first`: `exact` by row, and `rounded` by column, `stride` apart (a
// multiple of SPAN). The warp takes every `parts`-th span of them, from span `part`.
struct RowSet {
  const double* exact;
  const float* rounded;
  int n, p, stride, first, part, parts;
};

struct Query {
  const double* exact;
  const float* rounded;
};

INLINE float add_rounded(float sum, float difference) {
  if (POWER == 2) return fmaf(difference, difference, sum);
  return POWER == 1 ? sum + fabsf(difference) : fmaxf(sum, fabsf(difference));
}

INLINE float rounded_size(Query query, int p) {
  float size = 0;
  for (int c = 0; c < p; c++) size = add_rounded(size, query.rounded[c]);
  return size;
}

// The float32 sums of this lane's rows in the span from row `start`.
INLINE FourRows rounded_sums(RowSet X, Query query, int start) {
  const FourRows* __restrict__ column = (const FourRows*)(X.rounded + start) + LANE;
  FourRows sums = {};
#pragma unroll 5
  for (int c = 0; c < X.p; c++, column += X.stride / 4) {
    FourRows four = *column;
#pragma unroll
    for (int i = 0; i < 4; i++)
      sums.value[i] = add_rounded(sums.value[i], query.rounded[c] - four.value[i]);
  }
  return sums;
}

// The most that a float32 sum can be if the exact one is within `bound`. `size` is the query's sum.
// Past 2^120 something may have overflowed, and no row is ruled out.
INLINE float rounded_limit(double bound, float size, int p) {
  if (POWER != 1 && POWER != 2 && POWER != INF) bound = pow(bound + 0x1p-1000, 1. / POWER);
  double reach = POWER == 2 ? sqrt(bound) + 0x1p-21 * sqrt((double)size) : bound + 0x1p-21 * size;
  reach += p * 0x1p-60;
  double limit = (POWER == 2 ? reach * reach : reach) * (1 + (p + 8) * 0x1p-22);
  return limit < 0x1p120 && p < 1 << 20 ? limit : INF;
}

INLINE void scan_rows(Selection& best, RowSet X, Query query) {
  Survivors queue;
  float size = rounded_size(query, X.p), limit = 0;
  for (int start = X.part * SPAN, row = -1; start < X.n; start += X.parts * SPAN) {
    FourRows sums = rounded_sums(X, query, start);
    if (start == X.part * SPAN || best.bound.row != row)  // the bound has fallen
      limit = rounded_limit(best.bound.sum, size, X.p), row = best.bound.row;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      int own = start + 4 * LANE + i;
      if (queue.add(own, own < X.n && !(sums.value[i] > limit)))
        queue.measure(best, X.exact, query.exact, X.p, X.first);
    }
  }
  if (queue.count) queue.measure(best, X.exact, query.exact, X.p, X.first);
  best.flush();
}

// Searches one set of rows after another for the same query. Sorting costs as much as measuring,
// so each search ignores what lies beyond the reach of recent ones, and starts again if that
// leaves it short. The guess changes the time taken, never the answer.
struct Scanner {
  double guess = INF;

  INLINE void find(double* sums, long long* rows, int k, bool resume, RowSet X, Query query) {
    for (double reach = guess;; reach = INF) {
      Selection best(sums, rows, k, resume, reach);
      scan_rows(best, X, query);
      if (best.held == k || reach == INF) break;
    }
    double last = sums[k - 1];
    if (guess == INF)  // the count within a radius varies by about its root
      guess = last + (last - sums[k / 2]) * 3 * rsqrtf(k);
    else
      learn(last);
  }

  INLINE void learn(double last) {
    guess = last > guess ? 2 * last - guess : guess - (guess - last) / 64;
  }
};
