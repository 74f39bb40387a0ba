// float16 by its bits, which needs no CUDA header. Values below 2^-14 may become zero.
#include "warp.cuh"

struct Half {
  unsigned short bits;

  // Multiplying by 2^-112 moves a float's exponent to where a float16 has it.
  INLINE void operator=(double value) {
    unsigned wide = __float_as_int((float)value * 0x1p-112f);
    bits = (wide >> 16 & 0x8000) | ((wide + 0x1000) >> 13 & 0x7fff);
  }

  INLINE operator float() const {
    return __int_as_float((int)(short)bits * 0x2000 & 0x8fffe000) * 0x1p112f;
  }
};

// The length of a direction. It keeps a direction's entries clear of float16's underflow, and a
// product of two directions clear of its overflow.
constexpr double LENGTH = 128;
