// Euclidean search in many dimensions. A warp reads one query's products with one part of the
// rows, rules out the rows that screen.py's bound allows, and measures the rest exactly. It writes
// lists (parts, m, k), or resumes them. After measuring `patience` rows it gives the query up.
#include "half.cuh"
#include "select.cuh"

// Rows that a warp screens at once: four loads of eight to a lane.
constexpr int SPAN = 1024;

template <class Item> struct alignas(16) Eight {
  Item item[8];
};

// `products` is (m, stride), and `stride` a multiple of SPAN. Rows are numbered from `first`.
extern "C" __global__ void __launch_bounds__(BLOCK, 3)
screen(const PRODUCT* products, const RADIUS* radii, const RADIUS* query_radii, const REAL* X,
       const double* queries, double* sums, long long* rows, int* given_up, int n, int p,
       int stride, int first, int m, int k, int parts, int patience, double scale, double slack) {
  long long warp = warp_in_grid(), query = warp % m, part = warp / m;
  if (part >= parts || __any_sync(EVERY_LANE, given_up[query])) return;
  Selection best(sums + warp * k, rows + warp * k, k, first > 0);
  products += query * stride;
  Survivors queue;

  // The bound's test, rearranged as b (b - weight * product) > limit.
  double a = query_radii[query];
  RADIUS weight = 2 * a / (1 - slack) / (LENGTH * LENGTH), limit;
  auto set_limit = [&] {
    limit = ((best.bound.sum + 0x1p-1000) * scale * scale + 0x1p-60) / (1 - slack) - a * a;
  };
  auto survives = [&](RADIUS b, RADIUS product) { return !(b * (b - weight * product) > limit); };

  auto measure_queued = [&] {
    patience -= min(queue.count, 32);
    queue.measure(best, X, queries + query * p, p, first);
    best.flush_early();
    set_limit();
  };

  set_limit();
  for (int start = part * SPAN; start < n && patience >= 0; start += parts * SPAN) {
    int own = start + 8 * LANE;
    unsigned left = 0;
#pragma unroll
    for (int load = 0; load < 4; load++) {
      Eight<PRODUCT> product = *(const Eight<PRODUCT>*)(products + own + 256 * load);
      Eight<RADIUS> radius = *(const Eight<RADIUS>*)(radii + own + 256 * load);
#pragma unroll
      for (int i = 0; i < 8; i++)
        if (survives(radius.item[i], product.item[i])) left |= 1u << (8 * load + i);
    }
    // Each survivor is tested again as it joins the queue, because the limit keeps falling.
    for (; __any_sync(EVERY_LANE, left != 0); left &= left - 1) {
      int bit = __ffs(left) - 1, row = own + 256 * (bit / 8) + bit % 8;
      bool wanted = left && row < n && survives(radii[row], products[row]);
      if (queue.add(row, wanted)) measure_queued();
    }
  }
  if (queue.count) measure_queued();
  best.flush();
  if (patience < 0) given_up[query] = 1;
}
