// From neighbours to a prediction, as `AggregationRule` describes it. Macros give the WEIGHTS,
// whether their width is ADAPTIVE to k, and the number of CLASSES.
#include "neighbour.cuh"
#include "weights.cuh"

constexpr int VALUES = CLASSES ? CLASSES : 1, CHANNELS = CLASSES ? CLASSES : 3;

struct Row {
  double distance, y, variance;
};

// The weights of one query's neighbours. Distances within a factor of `stretch` are tied.
struct Weights {
  double nearest, stretch, width;

  INLINE double snapped(double distance) const {
    return distance <= nearest * stretch ? nearest : distance;
  }

  // `next` is the distance of neighbour k + 1.
  INLINE void adapt(double next) { width = snapped(next) > 0 ? snapped(next) : 1; }

  INLINE double of(double distance) const {
    double d = snapped(distance);
    if (WEIGHTS == UNIFORM) return 1;
    if (WEIGHTS == DISTANCE) return d == 0 ? 1 : nearest / d;
    return compute_window_weight<WEIGHTS>(d, nearest, width, 1 / width);
  }
};

// Σw, Σw²σ², and Σwy or each class's Σw.
struct Tally {
  double weight = 0, variance = 0, values[VALUES] = {};

  INLINE void add(double w, Row row) {
    weight += w;
    if (!CLASSES) values[0] += w * row.y, variance += w * w * row.variance;
#pragma unroll
    for (int c = 0; c < CLASSES; c++) values[c] += row.y == c ? w : 0;
  }

  INLINE void add(double w, const Tally& rows) {
    weight += w * rows.weight, variance += w * w * rows.variance;
#pragma unroll
    for (int c = 0; c < VALUES; c++) values[c] += w * rows.values[c];
  }
};

// The tally of k neighbours, where the k-th lies at `edge` and shares its place. `rows(i)`, for i
// below `count`, holds all that are no farther, apart from the tied ones that are added up `beyond`.
template <class Rows>
__device__ __noinline__ Tally with_ties(Rows rows, int count, int k, double edge, Weights weights,
                                        Tally beyond) {
  double left = k, tied = beyond.weight, stretch = weights.stretch;
  for (int i = 0; i < count; i++) {
    double distance = rows(i).distance;
    if (distance * stretch < edge) left--; else tied += distance <= edge * stretch;
  }
  Tally tally;
  tally.add(weights.of(edge) * left / tied, beyond);
  for (int i = 0; i < count; i++) {
    Row row = rows(i);
    if (row.distance <= edge * stretch)
      tally.add(weights.of(row.distance) * (row.distance * stretch < edge ? 1 : left / tied), row);
  }
  return tally;
}

// How votes become a class. There may be no `costs`, which then are 0 and 1.
struct Decision {
  const double *costs, *gains;
  double slack;

  INLINE int cheapest(const Tally& tally) const {
    double votes[VALUES], risks[VALUES], total = 0, least = INF;
#pragma unroll
    for (int c = 0; c < VALUES; c++) total += votes[c] = tally.values[c] * gains[c];
#pragma unroll
    for (int j = 0; j < VALUES; j++) {
      risks[j] = costs ? 0 : total - votes[j];
#pragma unroll
      for (int c = 0; c < VALUES; c++)
        if (costs) risks[j] += votes[c] * costs[c * VALUES + j];
      least = fmin(least, risks[j]);
    }
    int first = 0;
#pragma unroll
    for (int j = VALUES - 1; j >= 0; j--) first = risks[j] <= least + slack * total ? j : first;
    return first;
  }
};

// A predicted class takes one byte, which spares the passes that count them.
INLINE void store(double prediction, double* results, signed char* winners, long long place) {
  if (CLASSES) winners[place] = (int)prediction; else results[place] = prediction;
}

// What one point and k add up to over some replicates.
struct Totals {
  double sums[3] = {};
  int counts[VALUES] = {};

  // Returns the prediction.
  INLINE double add(const Tally& tally, double centre, Decision decision) {
    if (CLASSES) {
      int predicted = decision.cheapest(tally);
#pragma unroll
      for (int c = 0; c < VALUES; c++) counts[c] += c == predicted;
      return predicted;
    }
    double inverse = 1 / tally.weight, mean = tally.values[0] * inverse, error = mean - centre;
    sums[0] += error, sums[1] += error * error, sums[2] += tally.variance * inverse * inverse;
    return mean;
  }

  INLINE void write(double* cell, int channels, long long step) const {
#pragma unroll
    for (int c = 0; c < CHANNELS; c++)
      if (c < channels) cell[c * step] = CLASSES ? counts[c % VALUES] : sums[c % 3];
  }
};
