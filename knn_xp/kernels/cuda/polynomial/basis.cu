// What `factorise` needs for each member of a study: the middle and half-width of each column, the
// mean of y, and a tolerance that is no less than that of `linalg.design`. A team takes a member.
#include "team.cuh"

constexpr double ROUNDING = 0x1p-51, TOLERANCE = 1e-12;  // as in linalg.polynomials and design

extern "C" __global__ void __launch_bounds__(BLOCK)
basis(const double* X, const double* y, double* centres, double* scales, double* offsets,
      double* tolerance, long long members, int n, int p, int degree, int terms, int team_size) {
  Team team(members, team_size);
  long long member = team.job;
  double coarsest = 0, mean = 0;
  for (int c = 0; c < p; c++) {
    double low = INF, high = -INF;
    for (long long row = team.rank; row < n; row += team.size) {
      double x = X[(member * n + row) * p + c];
      low = fmin(low, x), high = fmax(high, x);
    }
    low = over_warp(low, [](double a, double b) { return fmin(a, b); }, team.size);
    high = over_warp(high, [](double a, double b) { return fmax(a, b); }, team.size);
    double centre = low / 2 + high / 2, spread = fmax(high - centre, centre - low);
    coarsest = fmax(coarsest, spread > 0 ? fmax(-low, high) * ROUNDING / spread : 1);
    if (team.leads) centres[member * p + c] = centre, scales[member * p + c] = spread;
  }
  for (long long row = team.rank; row < n; row += team.size) mean += y[member * n + row] * (1. / n);
  mean = team.total(mean);
  if (!team.leads) return;
  offsets[member] = mean;
  for (int k = 0; k < terms; k++)
    tolerance[member * terms + k] = (degree * coarsest + TOLERANCE) * sqrt((double)n);
}
