// The sums of a polynomial study. A thread takes one point, one setting and every `runs`-th
// replicate of one group, and writes totals (groups, runs, channels, m, settings).
#include "fits.cuh"

extern "C" __global__ void __launch_bounds__(BLOCK)
predictions(const double* points, long long points_step, const double* centre,
            long long centre_step, const double* centres, const double* scales,
            const double* transforms, const double* coordinates, const double* offsets,
            const int* sizes, double* totals, long long groups, int replicates, int runs,
            int channels, int m, int settings, double variance) {
  long long point = THREAD_IN_GRID % m, setting = THREAD_IN_GRID / m % settings;
  long long job = THREAD_IN_GRID / m / settings, group = job / runs;
  if (group >= groups) return;
  long long cell = point * settings + setting, channel = (long long)m * settings;
  double own[3] = {}, terms[TERMS], level = centre[group * centre_step + cell];
  int size = sizes[setting];
  for (int replicate = job % runs; replicate < replicates; replicate += runs) {
    long long member = group * replicates + replicate;
    Basis(centres, scales, member).evaluate(points + group * points_step + point * FEATURES, terms);
    double error = offsets[member] - level;
    UNROLLED for (int k = 0; k < TERMS; k++) {
      if (k == size) break;
      double psi = combined(transforms + (member * TERMS + k) * TERMS, terms, TERMS);
      error = fma(psi, coordinates[member * TERMS + k], error), own[2] = fma(psi, psi, own[2]);
    }
    own[0] += error, own[1] = fma(error, error, own[1]);
  }
  own[2] *= variance;
  UNROLLED for (int t = 0; t < 3; t++)
    if (t < channels) totals[(job * channels + t) * channel + cell] = own[t];
}
