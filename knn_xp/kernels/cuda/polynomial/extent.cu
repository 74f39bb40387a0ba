// Each column's least and greatest value and Σ share·w·x, (3, members, p). A team takes a column.
#include "team.cuh"

extern "C" __global__ void __launch_bounds__(BLOCK)
extent(const double* X, long long X_step, const double* weights, long long weights_step,
       const double* share, double* found, long long members, int n, int p, int team_size) {
  Team team(members * p, team_size);
  long long member = team.job / p;
  X += member * X_step + team.job % p, weights += member * weights_step;
  double low = INF, high = -INF, mean = 0;
  for (long long row = team.rank; row < n; row += team.size) {
    double x = X[row * p];
    if (weights[row] > 0) low = fmin(low, x), high = fmax(high, x);
    mean = fma(x, weights[row] * share[member], mean);
  }
  low = over_warp(low, [](double a, double b) { return fmin(a, b); }, team.size);
  high = over_warp(high, [](double a, double b) { return fmax(a, b); }, team.size);
  mean = team.total(mean);
  found += team.job;
  if (team.leads) found[0] = low, found[members * p] = high, found[2 * members * p] = mean;
}
