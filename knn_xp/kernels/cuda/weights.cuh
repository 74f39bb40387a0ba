// The weight functions of backend/weights.py, for kNN and the local polynomials alike.
#include "warp.cuh"

enum { UNIFORM, DISTANCE, GAUSSIAN, EPANECHNIKOV, TRICUBE, TRIANGULAR };

// The weight of a row at `distance`, for KIND from GAUSSIAN on. `nearest` is the least distance of
// any row, and `inverse` is 1 / `bandwidth`. In an empty window, the nearest rows get weight 1.
template <int KIND>
INLINE double compute_window_weight(double distance, double nearest, double bandwidth,
                                    double inverse) {
  if (KIND == GAUSSIAN) {  // relative to the nearest row, so that not every weight underflows
    double excess = (distance - nearest) * inverse * ((distance + nearest) * inverse);
    return distance == nearest ? 1 : exp(-excess / 2);
  }
  if (!(nearest < bandwidth)) return distance == nearest;
  double u = fmin(distance / bandwidth, 1.0);
  double cube_root = 1 - u * u * u;
  if (KIND == TRICUBE) return cube_root * cube_root * cube_root;
  return KIND == EPANECHNIKOV ? 1 - u * u : 1 - u;
}
