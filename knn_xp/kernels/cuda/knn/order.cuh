// The order of a query's nearest rows from float32 alone, where the gaps between them prove it.
//
// By scan.cuh, and since a sum of p squares is rounded p + 2 times, a float32 sum up to a limit L
// errs by at most about u ((p + 4) L + 4 |q| √L). Rows whose sums differ by over twice that are in
// their true order, and do not tie. A sum and its row then fit in one key, which sorts far faster.
#include "scan.cuh"

// With more rows, a key has too few bits left for the sum.
constexpr int MOST_KEYED_ROWS = 4096;

__shared__ unsigned all_keys[WARPS][2 * CHUNK];

// Sort 32 N keys, of which those from `count` on count as the greatest.
template <int N> INLINE void sort_keys(unsigned* keys, int count) {
  unsigned own[N];
#pragma unroll
  for (int i = 0; i < N; i++) own[i] = 32 * i + LANE < count ? keys[32 * i + LANE] : ~0u;
  sort(own, true);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < N; i++) keys[LANE * N + i] = own[i];
}

struct RoundedOrder {
  float length;  // of the query
  int row_bits = 8, credit;

  INLINE RoundedOrder(Query query, int n, int p)
      : length(sqrtf(rounded_size(query, p))), credit(n <= MOST_KEYED_ROWS ? 8 : 0) {
    while (1 << row_bits < min(n, MOST_KEYED_ROWS)) row_bits++;
  }

  // Write the `k` nearest `rows` and return true, or else leave the search to `scanner`.
  INLINE bool find(long long* rows, int k, RowSet X, Query query, Scanner& scanner) {
    float limit = scanner.guess;
    if (credit <= 0 || !(limit > 0x1p-60f && limit < 0x1p60f)) return false;
    unsigned* keys = all_keys[WARP];
    float steps = (~0u >> row_bits) - 2, scale = steps / limit;
    int count = 0;
    for (int start = 0; start < X.n; start += SPAN) {
      FourRows sums = rounded_sums(X, query, start);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        int row = start + 4 * LANE + i;
        bool wanted = (row < X.n) & (sums.value[i] <= limit);
        unsigned votes = __ballot_sync(EVERY_LANE, wanted), at = count + votes_below(votes);
        if (wanted) keys[at % (2 * CHUNK)] = (unsigned)(sums.value[i] * scale) << row_bits | row;
        count += __popc(votes);
      }
    }
    __syncwarp();
    // Twice the error, a sixteenth more for its higher-order terms, and the rounding of the keys.
    float gap = steps * 0x1.1p-23f * (X.p + 6 + 4 * length / sqrtf(limit)) + 4;
    bool close = count < k || count >= 2 * CHUNK;
    if (!close) {
      if (count < CHUNK) sort_keys<SLOTS>(keys, count); else sort_keys<2 * SLOTS>(keys, count);
      __syncwarp();
      for (int rank = LANE; rank < k; rank += 32) {
        close |= !((keys[rank + 1] >> row_bits) - (keys[rank] >> row_bits) > gap);
        rows[rank] = keys[rank] & ((1 << row_bits) - 1);
      }
    }
    __syncwarp();
    bool is_proved = !__ballot_sync(EVERY_LANE, close);
    if (is_proved) scanner.learn((keys[k - 1] >> row_bits) / scale);
    credit += is_proved ? 1 : -1;  // where it fails more often than not, it is not worth trying
    return is_proved;
  }
};
