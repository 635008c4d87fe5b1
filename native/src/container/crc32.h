// The zip's checksum. zlib has one, but its static builds often cannot go into a shared library.
#pragma once

#include <cstdint>
#include <string_view>

namespace glassrt {

uint32_t crc32(std::string_view bytes);
// Of two runs of bytes, one after the other.
uint32_t joined_crc32(uint32_t first, uint32_t second, uint64_t second_bytes);

}  // namespace glassrt
