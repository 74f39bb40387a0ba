// As much of CUDA as the kernels use, for g++. fibers.cpp runs the threads.
#define __global__
#define __device__
#define __shared__ static
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)

struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx;

// Hand in a value and wait for the warp or the block. Returns what its threads handed in.
const long long* meet_warp(long long value, int line);
const long long* meet_block(long long value, int line);

extern "C" double fabs(double), fmin(double, double), fmax(double, double), pow(double, double),
    fma(double, double, double), sqrt(double), log(double), sin(double), cos(double);

template <class To, class From> inline To cast_bits(From value) {
  union {
    From from;
    To to;
    long long zero = 0;
  } both;
  both.from = value;
  return both.to;
}

template <class Value> inline Value from_lane(Value value, int lane, int line) {
  return cast_bits<Value>(meet_warp(cast_bits<long long>(value), line)[lane]);
}

inline unsigned ballot(bool vote, int line) {
  const long long* votes = meet_warp(vote, line);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; lane++) bits |= (unsigned)votes[lane] << lane;
  return bits;
}

inline bool any_in_block(bool vote, int threads, int line) {
  const long long* votes = meet_block(vote, line);
  for (int thread = 0; thread < threads; thread++)
    if (votes[thread]) return true;
  return false;
}

inline int lane_below(int by) { return threadIdx.x % 32 - (threadIdx.x % 32 >= by ? by : 0); }

#define __syncthreads() meet_block(0, __LINE__)
#define __syncthreads_or(vote) any_in_block(vote, BLOCK, __LINE__)
#define __syncwarp() meet_warp(0, __LINE__)
#define __ballot_sync(mask, vote) ballot(vote, __LINE__)
#define __any_sync(mask, vote) (ballot(vote, __LINE__) != 0)
#define __shfl_sync(mask, value, lane) from_lane(value, lane, __LINE__)
#define __shfl_xor_sync(mask, value, by) from_lane(value, threadIdx.x % 32 ^ (by), __LINE__)
#define __shfl_up_sync(mask, value, by) from_lane(value, lane_below(by), __LINE__)
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
#define __longlong_as_double cast_bits<double, long long>
#define __double_as_longlong cast_bits<long long, double>
#define __int_as_float cast_bits<float, int>
#define __float_as_int cast_bits<int, float>

template <class Value> inline Value min(Value a, Value b) { return a < b ? a : b; }
template <class Value> inline Value max(Value a, Value b) { return a < b ? b : a; }
extern "C" double exp(double);
extern "C" float sqrtf(float), fabsf(float), fmaxf(float, float), fmaf(float, float, float);
inline float rsqrtf(float value) { return 1 / sqrt(value); }
inline void sincospi(double turns, double* sine, double* cosine) {
  *sine = sin(3.141592653589793 * turns), *cosine = cos(3.141592653589793 * turns);
}

// Call a kernel with arguments that each sit at the start of a 64-bit word.
template <class... Parameters> struct Call {
  Call(void (*kernel)(Parameters...), Parameters... arguments) { kernel(arguments...); }
};
template <class... Parameters> void call(void (*kernel)(Parameters...), const long long* words) {
  Call<Parameters...>{kernel, cast_bits<Parameters>(*words++)...};  // braces fix the order
}
