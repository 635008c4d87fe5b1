// The tags that glassrt/container/codec.py puts around values in plan.json.
#pragma once

#include <initializer_list>

#include "support/json.h"

namespace glassrt {

inline const std::string& tag_of(const Json& item) {
  expect(item.keys().size() == 1, "its plan has a value with no tag");
  return item.keys()[0];
}

// Of a list or a tuple.
inline std::span<const Json> items_of(const Json& item) {
  return (item.kind() == Json::Kind::list ? item : item["tuple"]).list();
}

// A field that has a default may be missing. So is one that is None.
inline const Json* optional_field(const Json& fields, std::string_view name) {
  const Json* found = fields.find(name);
  return found != nullptr && !found->is_null() ? found : nullptr;
}

inline std::span<const Json> listed(const Json& fields, std::string_view name) {
  const Json* found = optional_field(fields, name);
  return found != nullptr ? items_of(*found) : std::span<const Json>();
}

inline bool flag(const Json& fields, std::string_view name) {
  const Json* found = optional_field(fields, name);
  return found != nullptr && found->boolean();
}

inline bool is_real(const Json& item) {
  return item.kind() == Json::Kind::real ||
         (item.kind() == Json::Kind::object && tag_of(item) == "float");
}

// Infinities and NaNs are written as words.
inline double real_of(const Json& item) {
  if (item.kind() != Json::Kind::object) return item.real();
  return std::strtod(item["float"].string().c_str(), nullptr);
}

inline Shape integers_of(const Json& item) {
  Shape numbers;
  for (const Json& number : items_of(item)) numbers.push_back(number.integer());
  return numbers;
}

inline int number_below(size_t end, const Json& item, const char* kind) {
  expect(0 <= item.wide() && item.wide() < end, "its plan refers to ", kind, " ", item.wide(),
         ", but has ", end);
  return static_cast<int>(item.wide());
}

// The position of a word among those that are allowed, which is the value of its enum.
template <class Enum>
Enum one_of(std::initializer_list<std::string_view> words, const std::string& word) {
  for (size_t i = 0; i < words.size(); i++) {
    if (word == words.begin()[i]) return static_cast<Enum>(i);
  }
  fail(GLASSRT_ERROR_FILE, "its plan has the unknown word '", word, "'");
}

}  // namespace glassrt
