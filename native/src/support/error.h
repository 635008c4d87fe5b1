// Failures are exceptions up to the C interface, which makes a status of them.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "glassrt/glassrt.h"

namespace glassrt {

using Int = __int128;  // the formulas of dims pass through numbers beyond 64 bits
using Shape = std::vector<int64_t>;

class Error : public std::runtime_error {
 public:
  Error(GlassRTStatus status, const std::string& message)
      : std::runtime_error(message), status(status) {}
  GlassRTStatus status;
};

void append(std::string& to, std::string_view part);
void append(std::string& to, Int number);
void append(std::string& to, const Shape& shape);

template <class... Parts>
std::string text(const Parts&... parts) {
  std::string joined;
  (append(joined, parts), ...);
  return joined;
}

inline std::string quote(std::string_view name) { return text("\"", name, "\""); }

template <class... Parts>
[[noreturn]] void fail(GlassRTStatus status, const Parts&... parts) {
  throw Error(status, text(parts...));
}

// For what an engine file says.
template <class... Parts>
void expect(bool holds, const Parts&... otherwise) {
  if (!holds) fail(GLASSRT_ERROR_FILE, otherwise...);
}

// For what the caller gives.
template <class... Parts>
void require(bool holds, const Parts&... otherwise) {
  if (!holds) fail(GLASSRT_ERROR_INPUT, otherwise...);
}

}  // namespace glassrt
