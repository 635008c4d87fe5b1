#include "nvinfer/support/value.h"

#include <cstring>

namespace glassrt::nvinfer {
namespace {

constexpr int kDeepest = 16;

[[noreturn]] void malformed() {
  throw std::runtime_error("the data is damaged, or from another release of GlassRT");
}

template <typename T, typename Variant>
T const& held(Variant const& variant) {
  if (!std::holds_alternative<T>(variant)) malformed();
  return std::get<T>(variant);
}

template <typename T>
void put(std::string& out, char tag, T word) {
  out += tag;
  out.append(reinterpret_cast<char const*>(&word), sizeof word);
}

std::string_view take(std::string_view& data, uint64_t count) {
  if (count > data.size()) malformed();
  std::string_view const taken = data.substr(0, count);
  data.remove_prefix(count);
  return taken;
}

template <typename T>
T takeWord(std::string_view& data) {
  T word{};
  std::memcpy(&word, take(data, sizeof word).data(), sizeof word);
  return word;
}

Value takeValue(std::string_view& data, int depth) {
  char const tag = take(data, 1)[0];
  if (tag == 'f') return takeWord<double>(data);
  auto const word = takeWord<uint64_t>(data);
  if (tag == 'n') return {};
  if (tag == 'i') return word;
  if (tag == 'b') return std::string(take(data, word));
  if (tag != 'l' || depth > kDeepest) malformed();
  Value::List items;
  while (items.size() < word) items.push_back(takeValue(data, depth + 1));
  return items;
}

}  // namespace

Value::Value() = default;
Value::Value(double number) : held_(number) {}
Value::Value(std::string bytes) : held_(std::move(bytes)) {}
Value::Value(char const* text) : Value(text != nullptr ? Value(std::string(text)) : Value()) {}
Value::Value(List items) : held_(std::move(items)) {}
Value::Value(Sizes const& sizes) : held_(List(sizes.begin(), sizes.end())) {}
Value::Value(Value const& other) = default;
Value::Value(Value&& other) noexcept = default;
Value::~Value() = default;

Value& Value::operator=(Value other) noexcept {
  held_ = std::move(other.held_);
  return *this;
}

int64_t Value::integer() const { return held<int64_t>(held_); }
std::string const& Value::bytes() const { return held<std::string>(held_); }
Value::List const& Value::items() const { return held<List>(held_); }

Sizes Value::sizes() const {
  Sizes sizes;
  for (Value const& item : items()) sizes.push_back(item.integer());
  return sizes;
}

Value const& Value::operator[](size_t position) const {
  if (position >= items().size()) malformed();
  return items()[position];
}

void Value::encodeInto(std::string& out) const {
  if (isNothing()) {
    put(out, 'n', int64_t{0});
  } else if (auto const* number = std::get_if<double>(&held_)) {
    put(out, 'f', *number);
  } else if (auto const* text = std::get_if<std::string>(&held_)) {
    put(out, 'b', text->size());
    out += *text;
  } else if (isList()) {
    put(out, 'l', items().size());
    for (Value const& item : items()) item.encodeInto(out);
  } else {
    put(out, 'i', integer());
  }
}

Value Value::decoded(std::string_view data) { return takeValue(data, 0); }

}  // namespace glassrt::nvinfer
