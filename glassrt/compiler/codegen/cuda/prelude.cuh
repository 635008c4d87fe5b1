// What generated code uses. NVRTC has no standard headers.

using i8 = signed char; using i16 = short; using i32 = int; using i64 = long long;
using u8 = unsigned char; using u16 = unsigned short; using u32 = unsigned; using u64 = unsigned long long;
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)

template <class To, class From> DEVICE To bit_cast(From x) { To y; memcpy(&y, &x, sizeof y); return y; }

// Half types exist only in memory. `pack` rounds two values in one instruction.
struct half {
  u16 bits;
  half() = default;
  DEVICE explicit half(float x) : bits(pack(x, 0)) {}
  DEVICE explicit operator float() const { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
  static DEVICE u32 pack(float low, float high) { u32 r; asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(r) : "f"(low), "f"(high)); return r; }
};
struct bfloat16 {
  u16 bits;
  bfloat16() = default;
  DEVICE explicit bfloat16(float x) : bits(pack(x, 0)) {}
  DEVICE explicit operator float() const { return __uint_as_float(u32(bits) << 16); }
  static DEVICE u32 pack(float low, float high) { u32 r; asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(r) : "f"(low), "f"(high)); return r; }
};

// Unlike a shift, the assembler can cancel this against the packing of the same two halves.
DEVICE u16 half_of(u32 word, int which) {
  u16 low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
  return which ? high : low;
}

// Consecutive elements, which move in one instruction for each 16 bytes.
template <class T, int n> struct alignas(n * sizeof(T) < 16 ? n * sizeof(T) : 16) Vector {
  u32 words[n * sizeof(T) / 4];
  DEVICE T operator[](int i) const {
    if constexpr (sizeof(T) == 8) return bit_cast<T>(u64(words[2 * i + 1]) << 32 | words[2 * i]);
    else if constexpr (sizeof(T) == 2) return bit_cast<T>(half_of(words[i / 2], i % 2));
    else return bit_cast<T>(words[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8);
  }
};
template <class T> DEVICE T load(const T* from, bool inside) { return inside ? *from : T{}; }
template <class T, class From> DEVICE void store(T* to, From value, bool inside) { if (inside) *to = T(value); }
template <int n, class T> DEVICE Vector<T, n> load_vector(const T* from, bool inside) {
  Vector<T, n> vector = {};
  if (inside) vector = *(const Vector<T, n>*)from;
  return vector;
}
template <int n, class T, class From> DEVICE void store_vector(T* to, const From (&values)[n], bool inside) {
  Vector<T, n> vector;
  if constexpr (sizeof(T) == sizeof(From)) {
    memcpy(&vector, values, sizeof vector);
  } else {
    UNROLL for (int i = 0; i < n / 2; i++) vector.words[i] = T::pack(values[2 * i], values[2 * i + 1]);
  }
  if (inside) *(Vector<T, n>*)to = vector;
}

[[maybe_unused]] constexpr float FP16_OVERFLOW = 65520;  // the least number that rounds to infinity
// The multiply-add turns an infinity into a NaN, which fmaxf ignores.
DEVICE void keep_largest_finite(float& largest, float x) { largest = fmaxf(largest, fmaf(x, 0, fabsf(x))); }
DEVICE void report(i64* status, i32* alarm, i32 fault) { atomicMax(status, i64(fault)), *alarm = fault; }
DEVICE void relay_fault(i64* status, i64* early) { if (*early) atomicMax(status, *early), *early = 0; }

template <class T> DEVICE T floored(T rest, T divisor) { return rest != 0 && rest < 0 != divisor < 0 ? rest + divisor : rest; }
template <class T> DEVICE T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> DEVICE T maximum(T a, T b) { return a > b || a != a ? a : b; }
DEVICE float minimum(float a, float b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
DEVICE float maximum(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
DEVICE float quick_exp2(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE float quick_tanh(float x) { asm("tanh.approx.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE float quick_inverse(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE i8 round_to_int8(float x) { i32 r; asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(r) : "f"(x)); return r; }
DEVICE u8 to_float8(float x) { u16 r; asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(r) : "f"(x)); return r; }
DEVICE float from_float8(u8 x) { u32 r; asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(r) : "h"(u16(x))); return float(bit_cast<half>(r)); }

// Philox 4x32 with 10 rounds, as in ir/philox.py.
DEVICE i64 random_bits(u64 key, u64 low, u64 high) {
  u32 k0 = key, k1 = key >> 32, c0 = low, c1 = low >> 32, c2 = high, c3 = high >> 32;
  UNROLL for (int round = 0; round < 10; round++, k0 += 0x9E3779B9u, k1 += 0xBB67AE85u) {
    const u64 first = u64(c0) * 0xD2511F53u, second = u64(c2) * 0xCD9E8D57u;
    c0 = u32(second >> 32) ^ c1 ^ k0, c2 = u32(first >> 32) ^ c3 ^ k1, c1 = second, c3 = first;
  }
  return u64(c1) << 32 | c0;
}
