#include "container/crc32.h"

#include <array>
#include <cstring>

namespace glassrt {
namespace {

// A word is a polynomial over GF(2), whose highest bit is the constant term.
constexpr uint32_t kModulus = 0xEDB88320, kOne = 1U << 31, kOneByteLater = kOne >> 8;

uint32_t multiplied(uint32_t a, uint32_t b) {
  uint32_t result = 0;
  for (; a != 0; a <<= 1) {
    if ((a & kOne) != 0) result ^= b;
    b = b >> 1 ^ (b & 1) * kModulus;
  }
  return result;
}

// Row n has what each byte adds to the checksum when n more bytes follow it.
using CrcTables = std::array<std::array<uint32_t, 256>, 8>;

CrcTables crc_tables() {
  CrcTables tables;
  for (uint32_t byte = 0; byte < 256; byte++) {
    uint32_t share = byte;
    for (auto& row : tables) row[byte] = share = multiplied(kOneByteLater, share);
  }
  return tables;
}

}  // namespace

uint32_t crc32(std::string_view bytes) {
  static const CrcTables tables = crc_tables();
  uint32_t crc = ~0U;
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    uint64_t word = 0;
    std::memcpy(&word, bytes.data(), 8);
    word ^= crc;
    crc = 0;
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) crc ^= tables[7 - i][word >> 8 * i & 0xFF];
  }
  for (const char byte : bytes)
    crc = crc >> 8 ^ tables[0][(crc ^ static_cast<uint8_t>(byte)) & 0xFF];
  return ~crc;
}

uint32_t joined_crc32(uint32_t first, uint32_t second, uint64_t second_bytes) {
  for (uint32_t power = kOneByteLater; second_bytes != 0; second_bytes >>= 1) {
    if ((second_bytes & 1) != 0) first = multiplied(first, power);
    power = multiplied(power, power);
  }
  return first ^ second;
}

}  // namespace glassrt
