// What every kernel shares. NVRTC has no standard headers, so nothing here needs one.
#define INF __longlong_as_double(0x7ff0000000000000LL)
#define LANE ((int)threadIdx.x % 32)
#define WARP ((int)threadIdx.x / 32)
#define THREAD_IN_GRID ((long long)blockIdx.x * BLOCK + threadIdx.x)
#define WARPS (BLOCK / 32)
#define EVERY_LANE 0xffffffff
#define UNROLLED _Pragma("unroll")
#define INLINE __device__ __forceinline__

// The shuffle shows the compiler that the whole warp agrees, and so takes every branch together.
INLINE int warp_in_block() { return __shfl_sync(EVERY_LANE, WARP, 0); }
INLINE long long warp_in_grid() { return (long long)blockIdx.x * WARPS + warp_in_block(); }

// How many lanes below this one have their bit set in `votes`.
INLINE int votes_below(unsigned votes) { return __popc(votes & ((1u << LANE) - 1)); }

// `value` combined over the warp, or over each run of `lanes` lanes, in every lane.
template <class Combine> INLINE double over_warp(double value, Combine combine, int lanes = 32) {
  for (int stride = lanes / 2; stride; stride /= 2)
    value = combine(value, __shfl_xor_sync(EVERY_LANE, value, stride));
  return value;
}
