// What the polynomial kernels share. Macros give the shape of a fit, so that it stays in registers.
#include "team.cuh"

constexpr int NO_CONSTANT = -2;  // as in contracts/polynomial.py

// One member's basis, as `BasisArrays` describes it.
struct Basis {
  double centre[CENTRES], scale[CENTRES];

  INLINE Basis(const double* centres, const double* scales, long long member) {
    UNROLLED for (int j = 0; j < CENTRES; j++)
      centre[j] = centres[member * CENTRES + j], scale[j] = scales[member * CENTRES + j];
  }

  INLINE void evaluate(const double* row, double* terms) const {
    constexpr int recipe[TERMS][3] = RECIPE;
    constexpr bool newton = CENTRES > FEATURES;
    constexpr int first = recipe[0][0] == NO_CONSTANT ? 0 : 1;  // the first linear term
    terms[0] = 1;
    UNROLLED for (int k = first; k < TERMS; k++) {
      if (k < first + CENTRES) {
        terms[k] = (row[newton ? 0 : k - first] - centre[k - first]) / scale[k - first];
        if (newton) terms[k] *= terms[k - 1];
      } else {
        double product = terms[recipe[k][0]] * terms[recipe[k][1]];
        terms[k] = recipe[k][2] < 0 ? product : 2 * product - terms[recipe[k][2]];
      }
    }
  }
};

// Σ coef[j] terms[j] over the first `count` terms.
INLINE double combined(const double* coef, const double* terms, int count) {
  double sum = 0;
  UNROLLED for (int j = 0; j < TERMS; j++)
    if (j < count) sum = fma(coef[j], terms[j], sum);
  return sum;
}
