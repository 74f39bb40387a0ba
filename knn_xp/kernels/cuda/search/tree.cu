// Search in few dimensions. A warp takes one query down a tree of boxes, nearest box first.
// Node i has children 32 (i + 1) to 32 (i + 1) + 31, one to a lane; a leaf has 32 rows instead.
#include "select.cuh"

constexpr int MOST_LEVELS = 6;

// `columns` (p, stride) holds the rows in tree order, and `order` their numbers. `lows` and `highs`
// (p, nodes) bound each node's rows, and `firsts` is their least number, or NO_ROW. A query is given
// up after `patience` nodes.
extern "C" __global__ void __launch_bounds__(BLOCK)
tree(const double* columns, const int* order, const double* lows, const double* highs,
     const int* firsts, const double* queries, double* sums, long long* rows, int* given_up, int n,
     int p, long long stride, long long nodes, int first_leaf, int m, int k, int patience) {
  __shared__ Neighbour stacks[WARPS][32 * MOST_LEVELS];
  Neighbour* stack = stacks[warp_in_block()];  // boxes to visit, with a node in place of a row
  long long warp = warp_in_grid();
  if (warp >= m) return;
  const double* query = queries + warp * p;
  Selection best(sums + warp * k, rows + warp * k, k);
  int height = 0;

  auto measure_leaf = [&](int node) {
    int at = 32 * (node - first_leaf) + LANE;
    double sum = 0;
#pragma unroll 4
    for (int c = 0; c < p; c++) sum = add_column(sum, query[c] - columns[c * stride + at]);
    best.offer({sum, order[at]}, at < n);
    best.flush_early();
  };

  // Rounding is monotone, so a box's sum is no more than that of any row inside it.
  auto stack_children = [&](int node) {
    int child = 32 * (node + 1) + LANE;
    double sum = 0;
#pragma unroll 4
    for (int c = 0; c < p; c++) {
      double nearest = fmin(fmax(query[c], lows[c * nodes + child]), highs[c * nodes + child]);
      sum = add_column(sum, query[c] - nearest);
    }
    bool wanted = Neighbour{sum, firsts[child]} < best.bound;
    int count = __popc(__ballot_sync(EVERY_LANE, wanted));
    if (count == 0) return;
    Neighbour box[1] = {wanted ? Neighbour{sum, child} : nobody()};
    sort(box, true);
    height += count;
    __syncwarp();
    if (LANE < count) stack[height - 1 - LANE] = box[0];
    __syncwarp();
  };

  // A box at just the bound matters only if it holds an earlier row, so duplicates cost nothing.
  auto ruled_out = [&](Neighbour box) {
    if (box.sum == best.bound.sum) return firsts[box.row] > best.bound.row;
    return box.sum > best.bound.sum;
  };

  for (int node = -1;; node = stack[height].row) {
    if (node < first_leaf) stack_children(node); else measure_leaf(node);
    do height--;
    while (height >= 0 && ruled_out(stack[height]));
    if (height < 0 || --patience < 0) break;
  }
  given_up[warp] = patience < 0;
  best.flush();
}
