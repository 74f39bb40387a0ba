// The all-k path for one feature and few rows: a block sorts each replicate, and each thread grows
// a window around its point. A block takes BLOCK points, RANKS values of k and every `runs`-th
// replicate of one group. The arrays are those of path.cu.
#include "shares.cuh"

constexpr int MOST_ROWS = 256, RANKS = 32;

__shared__ double unsorted[MOST_ROWS], centres[RANKS][BLOCK];
// Places 1 to n hold the rows in order of x, between two infinities.
__shared__ double sorted_x[MOST_ROWS + 2], sorted_y[MOST_ROWS + 2], sorted_variance[MOST_ROWS + 2];

struct Replicate {
  const double *x, *y, *variances;
  int n;
};

INLINE void sort_rows(Replicate rows) {
  for (int row = threadIdx.x; row < rows.n; row += BLOCK) unsorted[row] = rows.x[row];
  __syncthreads();  // this also waits for the windows of the last replicate
  for (int row = threadIdx.x; row < rows.n; row += BLOCK) {
    double x = unsorted[row], y = rows.y[row];
    int place = 1, equal = 0;
#pragma unroll 8
    for (int other = 0; other < rows.n; other++)
      place += unsorted[other] < x, equal += unsorted[other] == x;
    if (equal > 1)
      for (int other = 0; other < row; other++) place += unsorted[other] == x;
    sorted_x[place] = x, sorted_y[place] = y;
    if (TOTALS == 3) sorted_variance[place] = rows.variances[row];
  }
  __syncthreads();
}

struct Window {
  double point, to_left, to_right;  // the sums of the nearest rows outside
  int left = 0, right;              // and their places
  double edge, y = 0, variance = 0;

  INLINE double sum_to(double x) { return (point - x) * (point - x); }

  INLINE Window(double point, int n) : point(point), right(n + 1) {
    while (right - left > 1) {
      int middle = (left + right) / 2;
      if (sorted_x[middle] < point) left = middle; else right = middle;
    }
    to_left = sum_to(sorted_x[left]), to_right = sum_to(sorted_x[right]);
  }

  // Take in the nearest row outside. Returns whether the next one is just as near.
  INLINE bool grow() {
    bool goes_left = to_left < to_right;
    int at = goes_left ? left-- : right++;
    y += sorted_y[at];
    if (TOTALS == 3) variance += sorted_variance[at];
    double next = sum_to(sorted_x[goes_left ? left : right]);
    edge = goes_left ? to_left : to_right;
    to_left = goes_left ? next : to_left, to_right = goes_left ? to_right : next;
    return (to_left == edge) | (to_right == edge);
  }
};

// The mean for a `k` whose window ends in a tie. On a line, equal distances have equal sums.
INLINE Mean mean_with_ties(int k, Window around, Replicate rows, bool share_ties) {
  Rows inside, tied;
  for (int row = 0; row < rows.n; row++)
    if (around.sum_to(rows.x[row]) < around.edge) inside.add({1, rows.y[row], rows.variances[row]});
  for (int row = 0; row < rows.n && (share_ties || inside.count + tied.count < k); row++)
    if (around.sum_to(rows.x[row]) == around.edge) tied.add({1, rows.y[row], rows.variances[row]});
  return shared_mean(inside, tied, k);
}

extern "C" __global__ void __launch_bounds__(BLOCK, TOTALS == 2 ? 3 : 2)
window(const double* x, const double* y, const double* variances, const double* points,
       const double* centre, double* totals, int replicates, int n, int m, int k, int runs,
       int sets, int channels, int share_ties) {
  int point_blocks = (m + BLOCK - 1) / BLOCK, rank_blocks = (k + RANKS - 1) / RANKS;
  int point = blockIdx.x % point_blocks * BLOCK + threadIdx.x;
  int first = blockIdx.x / point_blocks % rank_blocks * RANKS, ranks = min(RANKS, k - first);
  long long job = blockIdx.x / point_blocks / rank_blocks, group = job / runs;
  long long asked = group % sets * m + min(point, m - 1), channel = (long long)m * k;
  double own[TOTALS][RANKS] = {}, place = points[asked];
  totals += job * channels * channel + (long long)min(point, m - 1) * k + first;
  for (int i = 0; i < ranks; i++) centres[i][threadIdx.x] = centre[asked * k + first + i];
  if (threadIdx.x == 0) sorted_x[0] = -INF, sorted_x[n + 1] = INF;
  for (int replicate = job % runs; replicate < replicates; replicate += runs) {
    long long start = (group * replicates + replicate) * n;
    Replicate rows = {x + start, y + start, variances + start, n};
    sort_rows(rows);
    if (point >= m) continue;
    Window around(place, n);
    for (int rank = 0; rank < first; rank++) around.grow();
    bool any_tie = false;
#pragma unroll
    for (int i = 0; i < RANKS; i++) {
      if (i == ranks) break;
      bool tie = around.grow();
      double error = tie ? 0 : around.y - centres[i][threadIdx.x];
      own[0][i] += error, own[1][i] = fma(error, error, own[1][i]), any_tie |= tie;
      if (TOTALS == 3) own[TOTALS - 1][i] += tie ? 0 : around.variance;
    }
    if (!any_tie) continue;
    // Ties are rare, so they get a second walk, which leaves the first one short and unbranched.
    around = Window(place, n);
    for (int i = -first; i < ranks; i++) {
      if (!around.grow() || i < 0) continue;
      Mean mean = mean_with_ties(first + i + 1, around, rows, share_ties);
      double error = mean.y - centres[i][threadIdx.x];
      totals[i] += error, totals[channel + i] += error * error;
      if (channels == 3) totals[2 * channel + i] += TOTALS == 3 ? mean.variance : mean.unit_change;
    }
  }
#pragma unroll
  for (int t = 0; t < TOTALS; t++)
#pragma unroll
    for (int i = 0; i < RANKS; i++)
      if (point < m && i < ranks) totals[t * channel + i] += own[t][i];
}
