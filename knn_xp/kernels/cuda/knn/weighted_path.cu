// path.cu under any rule. A warp takes one point and every `runs`-th replicate of one group, and
// each lane takes SLOTS of the increasing `ks`, whose results go to their `columns`. They are totals
// (groups, runs, channels, m, settings) or, with no channels, predictions (members, m, settings).
// A `step` is how far apart groups, replicates or rows lie in an array, and 0 if they share it.
#include "rule.cuh"
#include "scan.cuh"

// One more neighbour shows a tie or gives a kernel its width, and another may be left out.
constexpr int LONGEST = CHUNK + 2;

INLINE double root(double sum) { return POWER == 2 ? sqrt(sum) : sum; }

struct Targets {
  const double *y, *variances;
  int variance_step;

  INLINE Row at(long long row, double sum) const {
    return {root(sum), y[row], variances[row * variance_step]};
  }
};

// The rows that come after `last` and tie with it, each with weight 1.
__device__ __noinline__ Tally tied_beyond(Neighbour last, double stretch, int left_out, RowSet X,
                                          const double* point, Targets targets) {
  Tally own;
  double edge = root(last.sum) * stretch;
  for (int row = LANE; row < X.n; row += 32) {
    double sum = exact_sum(point, X.exact + (long long)row * X.p, X.p);
    if (last < Neighbour{sum, row} && root(sum) <= edge && row != left_out)
      own.add(1, targets.at(row, sum));
  }
  auto plus = [](double a, double b) { return a + b; };
  own.weight = over_warp(own.weight, plus), own.variance = over_warp(own.variance, plus);
#pragma unroll
  for (int c = 0; c < VALUES; c++) own.values[c] = over_warp(own.values[c], plus);
  return own;
}

// The rank of `row` among `count` `rows`, or `count` if it is not there.
INLINE int rank_of(int row, const long long* rows, int count) {
  for (int start = 0; row >= 0 && start < count; start += 32) {
    unsigned votes = __ballot_sync(EVERY_LANE, start + LANE < count && rows[start + LANE] == row);
    if (votes) return start + __ffs(votes) - 1;
  }
  return count;
}

extern "C" __global__ void __launch_bounds__(BLOCK, CLASSES > 8 ? 2 : 3)
weighted_path(const double* exact, const float* rounded, const double* points,
              const float* rounded_points, int p, int stride, int most_k, int share_ties,
              const double* y, const double* variances, const double* centre, const int* ks,
              const int* columns, const double* costs, const double* gains, double* results,
              signed char* winners, int X_step, long long points_group_step,
              long long points_replicate_step, int variance_step, long long centre_step,
              int ks_step, int gains_step, int has_costs, int groups, int replicates, int n, int m,
              int settings, int runs, int channels, int first_left_out, double bandwidth,
              double stretch, double slack) {
  __shared__ double all_sums[WARPS][LONGEST], all_weights[WARPS][LONGEST];
  __shared__ long long all_rows[WARPS][LONGEST];
  __shared__ Row all_lists[WARPS][LONGEST];
  int own = warp_in_block(), reach = min(n, most_k + 1 + (first_left_out >= 0));
  double *sums = all_sums[own], *fixed_weights = all_weights[own];
  long long* rows = all_rows[own];
  Row* list = all_lists[own];
  long long warp = warp_in_grid(), point = warp % m, job = warp / m, group = job / runs;
  int left_out = first_left_out < 0 ? -1 : first_left_out + point;
  Totals totals[SLOTS];
  Scanner scanner;
  for (int base = 0, run = job % runs; base < replicates; base += runs) {
    __syncthreads();  // warps that read the same rows together find them in the cache
    if (group >= groups || base + run >= replicates) continue;
    long long member = group * replicates + base + run, set = member * X_step;
    long long asked = group * points_group_step + (base + run) * points_replicate_step + point * p;
    RowSet X = {exact + set * n * p, rounded + set * p * stride, n, p, stride, 0, 0, 1};
    Targets targets = {y + member * n, variances + member * n * variance_step, variance_step};
    scanner.find(sums, rows, reach, false, X, {points + asked, rounded_points + asked});
    int skipped = rank_of(left_out, rows, reach), count = reach - (skipped < reach);
    Weights weights = {root(sums[skipped == 0]), stretch, bandwidth};
    for (int rank = LANE; rank < count; rank += 32) {
      int at = rank + (rank >= skipped);
      list[rank] = targets.at(rows[at], sums[at]);
      if (!ADAPTIVE) fixed_weights[rank] = weights.of(list[rank].distance);
    }
    __syncwarp();
    double farthest = list[count - 1].distance;
    Tally running, beyond;
    if (share_ties && reach < n && farthest <= list[most_k - 1].distance * stretch)
      beyond = tied_beyond({sums[reach - 1], (int)rows[reach - 1]}, stretch, left_out, X,
                           points + asked, targets);
    Decision decision = {has_costs ? costs : nullptr, gains + member * gains_step, slack};
    int taken = 0;
#pragma unroll
    for (int i = 0; i < SLOTS; i++) {
      int setting = LANE * SLOTS + i;
      if (setting >= settings) break;
      int k = ks[member * ks_step + setting];
      double edge = list[k - 1].distance, next = list[min(k, count - 1)].distance;
      if (ADAPTIVE) weights.adapt(next), running = Tally(), taken = 0;
      for (; taken < k; taken++)
        running.add(ADAPTIVE ? weights.of(list[taken].distance) : fixed_weights[taken], list[taken]);
      Tally tally = running;
      if (share_ties && k < count && next <= edge * stretch)
        tally = with_ties([=](int rank) { return list[rank]; }, count, k, edge, weights,
                          farthest <= edge * stretch ? beyond : Tally());
      long long cell = point * settings + columns[setting];
      double level = channels && !CLASSES ? centre[group * centre_step + cell] : 0;
      double prediction = totals[i].add(tally, level, decision);
      if (!channels) store(prediction, results, winners, member * m * settings + cell);
    }
  }
#pragma unroll
  for (int i = 0; i < SLOTS; i++)
    if (group < groups && LANE * SLOTS + i < settings)
      totals[i].write(results + (job * channels * m + point) * settings + columns[LANE * SLOTS + i],
                      channels, (long long)m * settings);
}
