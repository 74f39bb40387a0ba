// The all-k path of a study, for k up to CHUNK. A warp takes one point and every `runs`-th
// replicate of one group, and writes TOTALS totals to zeros (groups, runs, channels, m, k). A further
// channel takes the change that shared ties make to a noise variance of 1. `points` and `centre`
// hold `sets` sets: one for each group, or one for all.
#include "order.cuh"
#include "shares.cuh"

// The running sums of `values` over the sorted neighbours `rows`: SLOTS ranks to a lane.
INLINE void running_sums(double (&sums)[SLOTS], const double* values, const long long* rows,
                         int k) {
  double own = 0;
#pragma unroll
  for (int i = 0; i < SLOTS; i++) {
    int rank = LANE * SLOTS + i;
    sums[i] = own += rank < k ? values[rows[rank]] : 0;
  }
  double before = __shfl_up_sync(EVERY_LANE, own, 1);
  if (LANE == 0) before = 0;
#pragma unroll
  for (int stride = 1; stride < 32; stride *= 2) {
    double lower = __shfl_up_sync(EVERY_LANE, before, stride);
    if (LANE >= stride) before += lower;
  }
#pragma unroll
  for (int i = 0; i < SLOTS; i++) sums[i] += before;
}

// Whether any two of `count` sorted sums could have the same square root.
INLINE bool may_tie(const double* sums, int count) {
  bool close = false;
  for (int rank = 1 + LANE; rank < count; rank += 32)
    close |= sums[rank] <= sums[rank - 1] * (1 + 0x1p-49);
  return __ballot_sync(EVERY_LANE, close);
}

// The rows that come after `last` and are at its distance.
__device__ __noinline__ Rows tied_beyond(Neighbour last, RowSet X, const double* point,
                                         const double* y, const double* variances) {
  Rows own;
  double distance = sqrt(last.sum);
  for (int row = LANE; row < X.n; row += 32) {
    double sum = exact_sum(point, X.exact + (long long)row * X.p, X.p);
    if (last < Neighbour{sum, row} && sqrt(sum) == distance) own.add({1, y[row], variances[row]});
  }
  auto plus = [](double a, double b) { return a + b; };
  return {(int)over_warp(own.count, plus), over_warp(own.y, plus), over_warp(own.variance, plus)};
}

// The mean for `k`, from `count` sorted neighbours and the rows `beyond` that tie with the last.
__device__ __noinline__ Mean mean_with_ties(int k, const double* sums, const long long* rows,
                                            int count, Rows beyond, const double* y,
                                            const double* variances) {
  Rows inside, tied;
  double edge = sqrt(sums[k - 1]);
  for (int rank = 0; rank < count; rank++) {
    double distance = sqrt(sums[rank]);
    if (distance > edge) return shared_mean(inside, tied, k);
    (distance < edge ? inside : tied).add({1, y[rows[rank]], variances[rows[rank]]});
  }
  tied.add(beyond);
  return shared_mean(inside, tied, k);
}

extern "C" __global__ void __launch_bounds__(BLOCK, 3)
path(const double* exact, const float* rounded, const double* points, const float* rounded_points,
     const double* y, const double* variances, const double* centre, double* totals, int groups,
     int replicates, int n, int p, int stride, int m, int k, int runs, int sets, int channels,
     int share_ties) {
  __shared__ double sums[WARPS][CHUNK + 1];
  __shared__ long long rows[WARPS][CHUNK + 1];
  int own_list = warp_in_block();
  int reach = min(n, k + share_ties);  // one more neighbour shows a tie at the largest k
  long long warp = warp_in_grid(), point = warp % m, job = warp / m, group = job / runs;
  long long asked = group % sets * m + point;
  double own[TOTALS][SLOTS] = {}, running[TOTALS - 1][SLOTS];
  Query query = {points + asked * p, rounded_points + asked * p};
  Scanner scanner;
  RoundedOrder rounded_order(query, n, p);
  for (int base = 0, run = job % runs; base < replicates; base += runs) {
    __syncthreads();  // warps that read the same rows together find them in the cache
    if (group >= groups || base + run >= replicates) continue;
    long long member = group * replicates + base + run;
    RowSet X = {exact + member * n * p, rounded + member * p * stride, n, p, stride, 0, 0, 1};
    const double *own_y = y + member * n, *own_variances = variances + member * n;
    bool is_settled = rounded_order.find(rows[own_list], k, X, query, scanner);
    if (!is_settled) scanner.find(sums[own_list], rows[own_list], reach, false, X, query);
    if (!is_settled && share_ties && may_tie(sums[own_list], reach)) {
      Neighbour last = {sums[own_list][reach - 1], (int)rows[own_list][reach - 1]};
      Rows beyond = tied_beyond(last, X, query.exact, own_y, own_variances);
#pragma unroll
      for (int i = 0; i < SLOTS; i++) {
        int rank = LANE * SLOTS + i;
        Mean mean = mean_with_ties(min(rank + 1, k), sums[own_list], rows[own_list], reach, beyond,
                                   own_y, own_variances);
        running[0][i] = mean.y;
        if (TOTALS == 3) running[TOTALS - 2][i] = mean.variance;
        if (channels > TOTALS && rank < k)
          totals[((job * channels + 2) * m + point) * k + rank] += mean.unit_change;
      }
    } else {
      running_sums(running[0], own_y, rows[own_list], k);
      if (TOTALS == 3) running_sums(running[TOTALS - 2], own_variances, rows[own_list], k);
    }
#pragma unroll
    for (int i = 0; i < SLOTS; i++) {
      double error = running[0][i] - centre[asked * k + min(LANE * SLOTS + i, k - 1)];
      own[0][i] += error;
      own[1][i] += error * error;
      if (TOTALS == 3) own[TOTALS - 1][i] += running[TOTALS - 2][i];
    }
  }
#pragma unroll
  for (int t = 0; t < TOTALS; t++)
#pragma unroll
    for (int i = 0; i < SLOTS; i++) {
      int rank = LANE * SLOTS + i;
      if (group < groups && rank < k)
        totals[((job * channels + t) * m + point) * k + rank] = own[t][i];
    }
}
