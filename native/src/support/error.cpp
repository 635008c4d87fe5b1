#include "support/error.h"

namespace glassrt {

void append(std::string& to, std::string_view part) { to += part; }

void append(std::string& to, Int number) {
  if (number < 0) to += '-';
  const size_t start = to.size();
  do {
    const int digit = static_cast<int>(number % 10);
    to.insert(start, 1, static_cast<char>('0' + (digit < 0 ? -digit : digit)));
    number /= 10;
  } while (number != 0);
}

void append(std::string& to, const Shape& shape) {
  to += '[';
  for (size_t axis = 0; axis < shape.size(); axis++) to += text(axis ? ", " : "", shape[axis]);
  to += ']';
}

}  // namespace glassrt
