// The one selection: a warp keeps the k nearest of the rows that it is offered, in order.
#include "neighbour.cuh"

// A warp sorts this many neighbours at a time, in registers.
constexpr int CHUNK = 32 * SLOTS;

INLINE void put_in_order(Neighbour& a, Neighbour& b, bool rising) {
  Neighbour first = a, second = b;
  bool swap = (second < first) == rising;
  a = swap ? second : first;
  b = swap ? first : second;
}

INLINE void put_in_order(unsigned& a, unsigned& b, bool rising) {
  unsigned low = min(a, b), high = max(a, b);
  a = rising ? low : high, b = rising ? high : low;
}

INLINE unsigned across(unsigned key, int by) { return __shfl_xor_sync(EVERY_LANE, key, by); }
INLINE Neighbour across(Neighbour own, int by) {
  return {__shfl_xor_sync(EVERY_LANE, own.sum, by), __shfl_xor_sync(EVERY_LANE, own.row, by)};
}

// Sort bitonic sequences that each span `lanes` lanes, of which each holds N consecutive items.
template <class Item, int N> INLINE void sort_bitonic(Item (&items)[N], int lanes, bool rising) {
  for (int stride = lanes / 2; stride; stride /= 2) {
    bool keeps_nearer = rising == !(LANE & stride);
#pragma unroll
    for (int i = 0; i < N; i++) {
      Item other = across(items[i], stride);
      put_in_order(items[i], other, keeps_nearer);
    }
  }
#pragma unroll
  for (int stride = N / 2; stride; stride /= 2)
#pragma unroll
    for (int i = 0; i < N; i++)
      if (!(i & stride)) put_in_order(items[i], items[i | stride], rising);
}

template <class Item, int N> INLINE void sort(Item (&items)[N], bool rising) {
#pragma unroll
  for (int size = 2; size < N; size *= 2)
#pragma unroll
    for (int stride = size / 2; stride; stride /= 2)
#pragma unroll
      for (int i = 0; i < N; i++)
        if (!(i & stride)) put_in_order(items[i], items[i | stride], !(i & size));
#pragma unroll
  for (int lanes = 1; lanes <= 32; lanes *= 2)
    sort_bitonic(items, lanes, lanes == 32 ? rising : !(LANE & lanes));
}

// Offered rows wait here until there are enough to be worth sorting.
__shared__ double waiting_sums[WARPS][CHUNK];
__shared__ int waiting_rows[WARPS][CHUNK];

// Merge the waiting rows into a sorted list that holds `held` neighbours and has room for `k`.
// The farther half of each chunk's merge is carried on to the next chunk.
__device__ __noinline__ void admit(double* sums, long long* rows, int k, int held, int waiting) {
  Neighbour carried[SLOTS], kept[SLOTS];
#pragma unroll
  for (int i = 0; i < SLOTS; i++) {
    int at = 32 * i + LANE;
    carried[i] =
        at < waiting ? Neighbour{waiting_sums[WARP][at], waiting_rows[WARP][at]} : nobody();
  }
  // A rising chunk and a falling one, compared place by place, split into two bitonic halves.
  sort(carried, held == 0);
  for (int start = 0;; start += CHUNK) {
    int own = start + LANE * SLOTS;
#pragma unroll
    for (int i = 0; i < SLOTS; i++) kept[i] = carried[i];
    if (start < held) {
#pragma unroll
      for (int i = 0; i < SLOTS; i++) {
        kept[i] = own + i < held ? Neighbour{sums[own + i], (int)rows[own + i]} : nobody();
        put_in_order(kept[i], carried[i], true);
      }
      sort_bitonic(kept, 32, true);
    }
#pragma unroll
    for (int i = 0; i < SLOTS; i++)
      if (own + i < k) sums[own + i] = kept[i].sum, rows[own + i] = kept[i].row;
    if (start >= held || start + CHUNK >= k) return;
    sort_bitonic(carried, 32, start + CHUNK >= held);
  }
}

// Every lane of a warp holds the same Selection and makes the same calls.
struct Selection {
  double* sums;
  long long* rows;
  int k, held, waiting;
  Neighbour bound;  // only what is nearer than this can matter

  // Start an empty list that ignores sums above `reach`, or `resume` a full one.
  INLINE Selection(double* sums, long long* rows, int k, bool resume = false, double reach = INF)
      : sums(sums), rows(rows), k(k), held(resume ? k : 0), waiting(0), bound{reach, NO_ROW} {
    tighten();
  }

  INLINE void tighten() {
    if (held == k) bound = {sums[k - 1], (int)rows[k - 1]};
  }

  // Each lane offers one row, or none if `real` is false.
  INLINE void offer(Neighbour candidate, bool real) {
    bool wanted = real & (candidate < bound);
    unsigned votes = __ballot_sync(EVERY_LANE, wanted);
    if (waiting + __popc(votes) > CHUNK) flush();
    int at = waiting + votes_below(votes);
    if (wanted) waiting_sums[WARP][at] = candidate.sum, waiting_rows[WARP][at] = candidate.row;
    waiting += __popc(votes);
  }

  INLINE void flush() {
    if (waiting == 0) return;
    __syncwarp();
    admit(sums, rows, k, held, waiting);
    __syncwarp();
    held = min(k, held + waiting);
    waiting = 0;
    tighten();
  }

  // For callers whose work depends on the bound: flush once that would tighten it much.
  INLINE void flush_early() {
    if (2 * waiting >= k) flush();
  }
};

// The rows that a filter lets through wait here, so that a whole warp measures them together.
__shared__ int survivors[WARPS][64];

struct Survivors {
  int count = 0;

  // Each lane adds one row, or none. Returns whether there are enough to measure.
  INLINE bool add(int row, bool wanted) {
    unsigned votes = __ballot_sync(EVERY_LANE, wanted);
    if (wanted) survivors[WARP][count + votes_below(votes)] = row;
    return (count += __popc(votes)) >= 32;
  }

  // Offer up to 32 of them to `best`, numbered from `first`. `X` is (n, p).
  template <class Real>
  INLINE void measure(Selection& best, const Real* X, const double* query, int p, int first) {
    int taken = min(count, 32);
    count -= taken;
    __syncwarp();
    long long row = survivors[WARP][count + min(LANE, taken - 1)];
    __syncwarp();
    best.offer({exact_sum(query, X + row * p, p), first + (int)row}, LANE < taken);
  }
};
