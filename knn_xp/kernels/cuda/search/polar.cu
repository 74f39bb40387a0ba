// Each row, centred and scaled, as a radius and a direction of `width` entries. A warp takes a row.
// Rows from `n` to `padded` are zero.
#include "half.cuh"

extern "C" __global__ void __launch_bounds__(BLOCK)
polar(const REAL* X, const double* centre, RADIUS* radii, PRODUCT* directions, int n, int padded,
      int p, int width, double scale) {
  long long row = warp_in_grid();
  if (row >= padded) return;
  auto entry = [&](int c) { return row < n && c < p ? (X[row * p + c] - centre[c]) * scale : 0; };
  double squares = 0;
  for (int c = LANE; c < p; c += 32) squares += entry(c) * entry(c);
  double radius = sqrt(over_warp(squares, [](double a, double b) { return a + b; }));
  // A tiny radius counts as zero. A huge one becomes NaN, which the screen never rules out.
  bool tiny = radius < 0x1p-60, huge = radius > 0x1p60;
  if (LANE == 0) radii[row] = tiny ? 0 : huge ? INF - INF : radius;
  double stretch = tiny || huge ? 0 : LENGTH / radius;
  for (int c = LANE; c < width; c += 32) directions[row * width + c] = entry(c) * stretch;
}
