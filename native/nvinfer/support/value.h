// What the library and Python tell each other. glassrt/support/tagged_values.py is the other half.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

namespace glassrt::nvinfer {

using Sizes = std::vector<int64_t>;

// Nothing, an integer, a float, bytes or a list. Asking for what it does not hold throws.
class Value {
 public:
  using List = std::vector<Value>;

  Value();
  Value(double number);
  Value(std::string bytes);
  Value(char const* text);  // null gives nothing
  Value(List items);
  Value(Sizes const& sizes);
  template <typename T, std::enable_if_t<std::is_integral_v<T> || std::is_enum_v<T>, int> = 0>
  Value(T number) : held_(static_cast<int64_t>(number)) {}
  // They are not inline, because each is a lot of code to compile.
  Value(Value const& other);
  Value(Value&& other) noexcept;
  Value& operator=(Value other) noexcept;
  ~Value();

  bool isNothing() const { return held_.index() == 0; }
  bool isList() const { return std::holds_alternative<List>(held_); }
  int64_t integer() const;
  int64_t const* ifInteger() const { return std::get_if<int64_t>(&held_); }
  std::string const& bytes() const;
  List const& items() const;
  Sizes sizes() const;
  Value const& operator[](size_t position) const;
  template <typename T>
  T as() const {
    return static_cast<T>(integer());
  }

  void encodeInto(std::string& out) const;
  static Value decoded(std::string_view data);

 private:
  std::variant<std::monostate, int64_t, double, std::string, List> held_;
};

template <typename... Items>
Value list(Items&&... items) {
  Value::List all;
  (all.emplace_back(std::forward<Items>(items)), ...);
  return all;
}

}  // namespace glassrt::nvinfer
