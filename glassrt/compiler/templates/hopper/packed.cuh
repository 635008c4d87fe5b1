// Unpacks two weights at a time, as templates/packed_tiles.py describes.

DEVICE u32 twice(half x) { return pair_of(x, x); }
DEVICE u32 subtract(u32 a, u32 b) { asm("sub.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b)); return a; }
DEVICE u32 multiply(u32 a, u32 b) { asm("mul.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b)); return a; }
// (words >> right) & mask ^ flipped, for both words.
DEVICE u32 move_bits(u32 words, int right, u32 mask, u32 flipped) {
  words = right < 0 ? words << -right : words >> right;
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(words) : "r"(mask * 0x10001), "r"(flipped));
  return words;
}
