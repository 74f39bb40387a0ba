// Kernel smoothers; see `LocalPolynomialRequest`. A team takes one point, one bandwidth and
// every `runs`-th replicate of one group, and adds to totals (groups, runs, m, settings, channels).
#include "team.cuh"
#include "weights.cuh"

#define COLUMNS (TERMS + TARGETS)

// SHAPE is an index into `WINDOW_FUNCTIONS`.
constexpr int WINDOW_KIND = GAUSSIAN + SHAPE;

// One member's rows, as seen from one point.
struct Window {
  const double *X, *weights, *point;
  int p, left_out;
  double scale;

  INLINE double distance(int row) const {
    double total = 0, gap = 0;
    for (int j = 0; j < p; j++)
      gap = (X[(long long)row * p + j] - point[j]) * scale, total += gap * gap;
    return p == 1 ? fabs(gap) : sqrt(total);
  }

  INLINE double share(int row) const { return row == left_out ? 0 : weights[row]; }

  // The monomials of the gap from the row `origin` to `x`.
  INLINE void expand(const double* x, const double* origin, double* terms) const {
    [[maybe_unused]] constexpr int factors[TERMS][2] = FACTORS;
    terms[0] = 1;
    UNROLLED for (int k = 1; k < TERMS; k++)
      terms[k] = k <= LINEAR ? (x[k - 1] - origin[k - 1]) * scale
                             : terms[factors[k][0]] * terms[1 + factors[k][1]];
  }
};

// Fill `sizes` with the least root of a pivot to trust. Returns whether no term spreads.
// `cpu.local_polynomial.moments` gives the reasons.
INLINE bool judge(const double (*sums)[COLUMNS], const double* asked, double* sizes) {
  [[maybe_unused]] constexpr int factors[TERMS][2] = FACTORS;
  double total = sums[0][0];
  bool flat = true;
  UNROLLED for (int k = 1; k < TERMS; k++) {
    if (k <= LINEAR) {
      double first = sums[0][k], second = sums[k][k];
      double about_point = fmax(second + asked[k] * (asked[k] * total - 2 * first), 0.0);
      double spread = second * (1 + 1e-12) - first * first / total;
      sizes[k] = FLAT * sqrt(about_point);
      flat &= spread <= about_point * (FLAT * FLAT * (TERMS == 1 + LINEAR));
    } else {
      sizes[k] = sizes[factors[k][0]] * sizes[1 + factors[k][1]] * (4 / FLAT) / sqrt(total);
    }
  }
  sizes[0] = 0;
  UNROLLED for (int k = 1; k < TERMS; k++) sizes[k] = fmax(sizes[k], CANCELLED * sqrt(sums[k][k]));
  return flat;
}

// Add each target's fit to `values`, and turn `coef` from the terms asked for into the c with which
// row i weighs wᵢ c·tᵢ. Returns whether they can be trusted.
INLINE bool solve(double (*sums)[COLUMNS], double* coef, double* values) {
  double sizes[TERMS], inverses[TERMS];
  bool flat = judge(sums, coef, sizes), sound = true;
  UNROLLED for (int j = 0; j < TERMS; j++) {
    bool skipped = flat && j > 0;
    sound &= skipped || sums[j][j] > fmax(sizes[j] * sizes[j], LEAST_PIVOT);
    inverses[j] = skipped ? 0 : 1 / sums[j][j];
    UNROLLED for (int k = j + 1; k < TERMS; k++) {
      double factor = sums[j][k] * inverses[j];
      UNROLLED for (int i = k; i < COLUMNS; i++) sums[k][i] = fma(-factor, sums[j][i], sums[k][i]);
      coef[k] -= factor * coef[j], sizes[k] += fabs(factor) * sizes[j];
    }
    UNROLLED for (int t = TERMS; t < COLUMNS; t++)
      values[t - TERMS] += coef[j] * inverses[j] * sums[j][t];
  }
  UNROLLED for (int j = TERMS - 1; j >= 0; j--) {
    UNROLLED for (int k = j + 1; k < TERMS; k++) coef[j] -= sums[j][k] * coef[k];
    coef[j] *= inverses[j];
  }
  return sound;
}

extern "C" __global__ void __launch_bounds__(BLOCK)
local(const double* X, long long X_step, const double* y, long long y_step, const double* weights,
      long long weights_step, const double* variances, long long variances_step,
      const double* points, long long points_step, const double* centre, long long centre_step,
      const int* own, const double* bandwidths, double* totals, int* declined,
      long long groups, int replicates, int from, int to, int runs, int n, int p, int m,
      int settings, int centred, int leverage, int noisy, double scale, int team_size) {
  Team team(groups * runs * m * settings, team_size);
  long long cell = team.job % ((long long)m * settings), job = team.job / m / settings;
  long long point = cell / settings, group = job / runs;
  double bandwidth = bandwidths[cell % settings], inverse = 1 / bandwidth;
  double added[TARGETS] = {}, squares = 0, own_weights = 0, noise = 0;
  double level = centred ? centre[group * centre_step + cell] : 0;
  // Every team of a warp makes the same number of turns, since all lanes take part in a shuffle.
  for (int turn = from; turn < to; turn += runs) {
    int replicate = turn + (int)(job % runs);
    long long member = group * replicates + min(replicate, to - 1);
    const double* targets = y + member * y_step;
    Window window = {X + member * X_step, weights + member * weights_step,
                     points + group * points_step + point * p, p, leverage ? -1 : own[point], scale};

    double nearest = INF, farthest = 0, chosen = 0;
    for (int row = team.rank; row < n; row += team.size) {
      double distance = window.distance(row);
      farthest = fmax(farthest, distance);
      if (distance < nearest && window.share(row) > 0) nearest = distance, chosen = row;
    }
    auto least = [&](double x) {
      return over_warp(x, [](double a, double b) { return fmin(a, b); }, team.size);
    };
    double own_nearest = nearest;
    nearest = least(nearest), farthest = -least(-farthest);
    long long first = (long long)least(own_nearest == nearest ? chosen : INF);
    const double* origin = window.X + first * p;
    auto weighed = [&](int row, double* terms) {
      double share = window.share(row);
      window.expand(window.X + (long long)row * p, origin, terms);
      if (!(share > 0)) return 0.0;
      double distance = window.distance(row);
      return share * compute_window_weight<WINDOW_KIND>(distance, nearest, bandwidth, inverse);
    };

    double sums[TERMS][COLUMNS] = {}, columns[COLUMNS], coef[TERMS], values[TARGETS] = {};
    UNROLLED for (int t = TERMS; t < COLUMNS; t++)  // a row of little weight may hold an outlier
      values[t - TERMS] = window.share(first) < 1 ? 0 : targets[first * TARGETS + t - TERMS];
    for (int row = team.rank; row < n; row += team.size) {
      double w = weighed(row, columns);
      UNROLLED for (int t = TERMS; t < COLUMNS; t++)
        columns[t] = targets[(long long)row * TARGETS + t - TERMS] - values[t - TERMS];
      UNROLLED for (int j = 0; j < TERMS; j++)
        UNROLLED for (int k = j; k < COLUMNS; k++)
          sums[j][k] = fma(w * columns[j], columns[k], sums[j][k]);
    }
    UNROLLED for (int j = 0; j < TERMS; j++)
      UNROLLED for (int k = j; k < COLUMNS; k++) sums[j][k] = team.total(sums[j][k]);
    window.expand(window.point, origin, coef);
    bool sound = solve(sums, coef, values);

    double variance = 0;
    for (int row = team.rank; row < n * noisy; row += team.size) {
      double w = weighed(row, columns), tilt = 0;
      UNROLLED for (int k = 0; k < TERMS; k++) tilt = fma(coef[k], columns[k], tilt);
      variance = fma(w * tilt * (w * tilt), variances[member * variances_step + row], variance);
    }
    variance = team.total(variance);

    sound &= nearest < RANGE && farthest < RANGE && farthest > 1 / RANGE && variance < INF;
    UNROLLED for (int t = 0; t < TARGETS; t++) sound &= fabs(values[t]) < INF;
    if (replicate >= to || !team.leads) continue;
    declined[member * m * settings + cell] = !sound;
    if (!sound) continue;
    UNROLLED for (int t = 0; t < TARGETS; t++) added[t] += values[t] - level;
    squares += (values[0] - level) * (values[0] - level), noise += variance;
    if (leverage) own_weights += coef[0] * window.weights[own[point]];
  }
  if (!team.leads) return;
  double* out = totals + team.job * (TARGETS + centred + leverage + noisy);
  UNROLLED for (int t = 0; t < TARGETS; t++) out[t] += added[t];
  if (centred) out[TARGETS] += squares;
  if (leverage) out[TARGETS + centred] += own_weights;
  if (noisy) out[TARGETS + centred + leverage] += noise;
}
