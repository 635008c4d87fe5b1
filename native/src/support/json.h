// A JSON tree whose accessors refuse a wrong type. It keeps the order of keys, and long integers.
#pragma once

#include <span>

#include "support/error.h"

namespace glassrt {

class Json {
 public:
  enum class Kind : uint8_t { null, boolean, integer, real, string, list, object };

  // NaN and Infinity, which Python writes, are read as null.
  static Json parse(std::string source);

  Kind kind() const { return kind_; }
  bool is_null() const { return kind_ == Kind::null; }
  bool boolean() const;
  Int wide() const;  // a bool is 0 or 1
  int64_t integer() const;
  double real() const;
  const std::string& string() const;
  std::span<const Json> list() const;

  std::span<const std::string> keys() const;
  std::span<const Json> values() const;
  const Json* find(std::string_view key) const;
  const Json& operator[](std::string_view key) const;
  const Json& at(size_t position) const;

 private:
  class Builder;
  void check_kind(Kind wanted, const char* name) const;

  Int integer_ = 0;
  double real_ = 0;
  std::string string_;
  std::vector<std::string> keys_;
  std::vector<Json> items_;
  Kind kind_ = Kind::null;
};

}  // namespace glassrt
