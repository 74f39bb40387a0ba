// window.cu under any rule that shares ties. A block takes BLOCK points, RANKS of the `ks` and every
// `runs`-th replicate of one group. The arrays are those of weighted_path.cu.
#include "rule.cuh"

constexpr int MOST_ROWS = 256;

// Places 1 to n hold the rows in order of x, between two infinities.
__shared__ double sorted_x[MOST_ROWS + 2], sorted_y[MOST_ROWS + 2], sorted_variance[MOST_ROWS + 2];
__shared__ double unsorted[MOST_ROWS];
__shared__ int place_of[MOST_ROWS];

INLINE void sort_rows(const double* x, const double* y, const double* variances, int variance_step,
                      int n) {
  for (int row = threadIdx.x; row < n; row += BLOCK) unsorted[row] = x[row];
  __syncthreads();  // this also waits for the windows of the last replicate
  for (int row = threadIdx.x; row < n; row += BLOCK) {
    double own = unsorted[row];
    int place = 1;
    for (int other = 0; other < row; other++) place += unsorted[other] <= own;
    for (int other = row + 1; other < n; other++) place += unsorted[other] < own;
    sorted_x[place] = own, sorted_y[place] = y[row], place_of[row] = place;
    sorted_variance[place] = variances[row * variance_step];
  }
  __syncthreads();
}

// The rows between the places `left` and `right`, without the one that is `left_out`.
struct Window {
  double point;
  int left_out, n, left = 0, right;

  INLINE Window(double point, int left_out, int n)
      : point(point), left_out(left_out), n(n), right(n + 1) {
    while (right - left > 1) {
      int middle = (left + right) / 2;
      if (sorted_x[middle] < point) left = middle; else right = middle;
    }
    right += right == left_out;  // that row is at the point, so it is never on the left
  }

  INLINE double distance(int place) const { return fabs(point - sorted_x[place]); }
  INLINE double next() const { return fmin(distance(left), distance(right)); }
  INLINE int size() const { return right - left - 1; }

  INLINE Row at(int place) const {
    return {place == left_out ? INF : distance(place), sorted_y[place], sorted_variance[place]};
  }

  // Take in the nearest row outside.
  INLINE Row grow() {
    int place = right > n || distance(left) < distance(right) ? left-- : right++;
    right += right == left_out;
    return at(place);
  }

  INLINE Row operator()(int i) const { return at(left + 1 + i); }
};

__device__ __noinline__ Tally weighed(Window rows, Weights weights) {
  Tally tally;
  for (int i = 0; i < rows.size(); i++)
    if (Row row = rows(i); row.distance < INF) tally.add(weights.of(row.distance), row);
  return tally;
}

extern "C" __global__ void __launch_bounds__(BLOCK)
weighted_window(const double* x, const double* points, const double* y, const double* variances,
                const double* centre, const int* ks, const int* columns, const double* costs,
                const double* gains, double* results, signed char* winners, int X_step,
                long long points_group_step, long long points_replicate_step, int variance_step,
                long long centre_step, int ks_step, int gains_step, int has_costs, int groups,
                int replicates, int n, int m, int settings, int runs, int channels,
                int first_left_out, double bandwidth, double stretch, double slack) {
  int point_blocks = (m + BLOCK - 1) / BLOCK, rank_blocks = (settings + RANKS - 1) / RANKS;
  long long point = blockIdx.x % point_blocks * BLOCK + threadIdx.x;
  int first = blockIdx.x / point_blocks % rank_blocks * RANKS, ranks = min(RANKS, settings - first);
  long long job = blockIdx.x / point_blocks / rank_blocks, group = job / runs;
  Totals totals[RANKS];
  if (threadIdx.x == 0) sorted_x[0] = -INF, sorted_x[n + 1] = INF;
  for (int replicate = job % runs; replicate < replicates; replicate += runs) {
    long long member = group * replicates + replicate;
    sort_rows(x + member * n * X_step, y + member * n, variances + member * n * variance_step,
              variance_step, n);
    if (point >= m) continue;
    Window around(points[group * points_group_step + replicate * points_replicate_step + point],
                  first_left_out < 0 ? -1 : place_of[first_left_out + point], n);
    Weights weights = {around.next(), stretch, bandwidth};
    Decision decision = {has_costs ? costs : nullptr, gains + member * gains_step, slack};
    Tally running;
    Row last;
    int taken = 0;
#pragma unroll
    for (int i = 0; i < RANKS; i++) {
      if (i == ranks) break;
      int k = ks[member * ks_step + first + i];
#pragma unroll 1
      for (; taken < k; taken++) {
        last = around.grow();
        if (!ADAPTIVE) running.add(weights.of(last.distance), last);
      }
      double next = around.next(), edge = last.distance;
      if (ADAPTIVE) weights.adapt(next < INF ? next : edge);
      Tally tally = running;
      if (next <= edge * stretch) {
        Window wider = around;
#pragma unroll 1
        while (wider.size() < n && wider.next() <= edge * stretch) wider.grow();
        tally = with_ties(wider, wider.size(), k, edge, weights, Tally());
      } else if (ADAPTIVE) {
        tally = weighed(around, weights);
      }
      long long cell = point * settings + columns[first + i];
      double level = channels && !CLASSES ? centre[group * centre_step + cell] : 0;
      double prediction = totals[i].add(tally, level, decision);
      if (!channels) store(prediction, results, winners, member * m * settings + cell);
    }
  }
#pragma unroll
  for (int i = 0; i < RANKS; i++)
    if (point < m && i < ranks)
      totals[i].write(results + (job * channels * m + point) * settings + columns[first + i],
                      channels, (long long)m * settings);
}
