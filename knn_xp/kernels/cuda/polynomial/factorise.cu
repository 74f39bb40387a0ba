// Each member's transform to orthonormal functions, and its targets' coordinates on them, by two
// passes of Cholesky QR. A member with nearly collinear columns sets `declined`. If PENALISED,
// `penalty` (members, TERMS, extra) holds further rows, whose targets are zero.
#include "fits.cuh"

constexpr int COLUMNS = TERMS + TARGETS;
constexpr double ILL_CONDITIONED = 1e10;  // as in linalg.orthogonal

// Factorise in place, which turns the targets' rows into coordinates, and update the transform.
// Returns infinity on a breakdown, and otherwise the growth, which only a first pass can judge.
INLINE double cholesky(double (&products)[COLUMNS][TERMS], double (&transform)[TERMS][TERMS]) {
  double growth = 0;
  UNROLLED for (int k = 0; k < TERMS; k++) {
    double pivot = products[k][k] - combined(products[k], products[k], k);
    double inverse = 1 / sqrt(pivot), squares = 0;
    UNROLLED for (int i = k + 1; i < COLUMNS; i++)
      products[i][k] = (products[i][k] - combined(products[i], products[k], k)) * inverse;
    UNROLLED for (int i = 0; i <= k; i++) {
      UNROLLED for (int j = i; j < k; j++)
        transform[k][i] = fma(-products[k][j], transform[j][i], transform[k][i]);
      transform[k][i] *= inverse;
      squares = fma(transform[k][i] * transform[k][i], products[i][i], squares);
    }
    growth = pivot * ILL_CONDITIONED > products[k][k] ? fmax(growth, squares) : INF;
  }
  return growth;
}

extern "C" __global__ void __launch_bounds__(BLOCK)
factorise(const double* X, long long X_step, const double* y, long long y_step,
          const double* weights, long long weights_step, const double* offset,
          const double* centres, const double* scales, const double* tolerance,
          const double* penalty, double* transforms, double* coordinates, int* declined,
          long long members, int n, int extra, int team_size) {
  Team team(members, team_size);
  long long member = team.job;
  X += member * X_step, y += member * y_step, weights += member * weights_step;
  Basis basis(centres, scales, member);
  double transform[TERMS][TERMS] = {}, products[COLUMNS][TERMS], columns[COLUMNS];
  UNROLLED for (int k = 0; k < TERMS; k++) transform[k][k] = 1;
  bool sound = true;
#pragma unroll 1
  for (int pass = 0; pass < 2; pass++) {
    UNROLLED for (int k = 0; k < COLUMNS; k++)
      UNROLLED for (int j = 0; j < TERMS; j++) products[k][j] = 0;
    for (long long row = team.rank; row < n + PENALISED * extra; row += team.size) {
      bool is_data = !PENALISED || row < n;
      if (is_data) basis.evaluate(X + row * FEATURES, columns);
      UNROLLED for (int k = 0; k < TERMS; k++)
        if (!is_data) columns[k] = penalty[(member * TERMS + k) * extra + row - n];
      UNROLLED for (int k = TERMS - 1; k >= 0; k--)
        if (pass) columns[k] = combined(transform[k], columns, k + 1);
      UNROLLED for (int t = 0; t < TARGETS; t++)
        columns[TERMS + t] = is_data ? y[row * TARGETS + t] - offset[member * TARGETS + t] : 0;
      double weight = is_data ? weights[row] : 1;
      UNROLLED for (int j = 0; j < TERMS; j++)
        UNROLLED for (int k = j; k < COLUMNS; k++)
          products[k][j] = fma(columns[k], weight * columns[j], products[k][j]);
    }
    UNROLLED for (int j = 0; j < TERMS; j++)
      UNROLLED for (int k = j; k < COLUMNS; k++) products[k][j] = team.total(products[k][j]);
    sound &= cholesky(products, transform) < (pass ? INF : ILL_CONDITIONED);
  }
  if (!team.leads) return;
  UNROLLED for (int k = 0; k < TERMS; k++) {
    double error = 0;
    UNROLLED for (int j = 0; j < TERMS; j++) {
      transforms[(member * TERMS + k) * TERMS + j] = transform[k][j];
      error += fabs(transform[k][j]) * tolerance[member * TERMS + j];
    }
    sound &= error < 0.1;
    UNROLLED for (int t = 0; t < TARGETS; t++)
      coordinates[(member * TERMS + k) * TARGETS + t] = products[TERMS + t][k];
  }
  if (!sound) *declined = 1;
}
