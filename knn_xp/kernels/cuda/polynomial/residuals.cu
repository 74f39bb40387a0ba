// Rows `first` to `last` of each member's leverages, fitted values and residuals; the fit of those
// residuals, which corrects the solution's rounding; and Σ w (residual / size)².
#include "fits.cuh"

extern "C" __global__ void __launch_bounds__(BLOCK)
residuals(const double* X, long long X_step, const double* y, long long y_step,
          const double* weights, long long weights_step, const double* offset,
          const double* centres, const double* scales, const double* transforms,
          const double* solutions, const double* sizes, REAL* leverage, REAL* fitted, REAL* errors,
          double* corrections, double* squares, long long members, int n, int first, int last,
          int team_size) {
  Team team(members, team_size);
  long long member = team.job;
  X += member * X_step, y += member * y_step, weights += member * weights_step;
  const double* transform = transforms + member * TERMS * TERMS;
  Basis basis(centres, scales, member);
  double moments[TARGETS][TERMS] = {}, left[TARGETS] = {}, terms[TERMS], psi[TERMS];
  for (long long row = first + team.rank; row < last; row += team.size) {
    basis.evaluate(X + row * FEATURES, terms);
    UNROLLED for (int k = 0; k < TERMS; k++) psi[k] = combined(transform + k * TERMS, terms, TERMS);
    leverage[member * n + row] = combined(psi, psi, TERMS) * weights[row];
    UNROLLED for (int t = 0; t < TARGETS; t++) {
      long long target = member * TARGETS + t, at = (member * n + row) * TARGETS + t;
      double fit = combined(solutions + target * TERMS, terms, TERMS);
      double error = y[row * TARGETS + t] - offset[target] - fit, scaled = error / sizes[target];
      fitted[at] = fit + offset[target], errors[at] = error;
      left[t] = fma(scaled * weights[row], scaled, left[t]);
      UNROLLED for (int k = 0; k < TERMS; k++)
        moments[t][k] = fma(scaled * weights[row], psi[k], moments[t][k]);
    }
  }
  UNROLLED for (int t = 0; t < TARGETS; t++) {
    long long target = member * TARGETS + t;
    double correction[TERMS] = {}, total = team.total(left[t]);
    UNROLLED for (int k = 0; k < TERMS; k++) {
      double moment = team.total(moments[t][k]) * sizes[target];
      UNROLLED for (int j = 0; j < TERMS; j++) correction[j] += moment * transform[k * TERMS + j];
    }
    if (!team.leads) continue;
    squares[target] = total;
    UNROLLED for (int j = 0; j < TERMS; j++) corrections[target * TERMS + j] = correction[j];
  }
}
