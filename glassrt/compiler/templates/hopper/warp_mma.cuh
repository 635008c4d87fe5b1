// Tensor cores for one warp, with operands that come from memory straight into registers.
// The order along k is free, so a thread's 16 bytes of a row serve two instructions as they lie.

template <class T> DEVICE u32 pair_of(T low, T high) {
  u32 both;
  asm("mov.b32 %0, {%1, %2};" : "=r"(both) : "h"(bit_cast<u16>(low)), "h"(bit_cast<u16>(high)));
  return both;
}

// sums += a b, for 16 rows, 8 columns and 16 steps. Thread 4 * g + quad has rows g and g + 8 of a, and column g of b.
// Its sum 2 * r + e is column 2 * quad + e of row g + 8 * r.
#define WARP_MMA(Type, name) \
  DEVICE void warp_mma(Type, float (&sums)[4], uint2 upper, uint2 lower, uint2 b) { \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." name "." name ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
        : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(b.x), "r"(b.y)); \
  }
WARP_MMA(half, "f16")
WARP_MMA(bfloat16, "bf16")

template <class T> DEVICE uint2 four_of(const T* x) { return {pair_of(x[0], x[1]), pair_of(x[2], x[3])}; }

// Takes two neighbouring columns of row g, in each of two blocks of 8 rows, and gives the b of those 16 rows.
// Its column 2 * quad + e is the one that was column e of the threads with that quad.
template <class T> DEVICE uint2 transposed(const T* upper, const T* lower) {
  uint2 b = {pair_of(upper[0], upper[1]), pair_of(lower[0], lower[1])};
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0; movmatrix.sync.aligned.m8n8.trans.b16 %1, %1;" : "+r"(b.x), "+r"(b.y));
  return b;
}
