#include "support/json.h"

#include <nlohmann/json.hpp>

#include "support/numbers.h"

namespace glassrt {
namespace {

// The deepest recipe takes 800 levels. The limit bounds the stack of all that walks a tree.
constexpr size_t kDeepestJson = 1000;
constexpr size_t kMostDigits = 38;

void replace_non_finite(std::string& source) {
  bool in_string = false;
  for (size_t i = 0; i < source.size(); i++) {
    if (source[i] == '"') {
      in_string = !in_string;
    } else if (in_string) {
      i += source[i] == '\\';
    } else if (source[i] == 'N' && source.compare(i, 3, "NaN") == 0) {
      source.replace(i, 3, "null");
    } else if (source[i] == 'I' && source.compare(i, 8, "Infinity") == 0) {
      source.replace(i, 8, "null    ");
      if (i > 0 && source[i - 1] == '-') source[i - 1] = ' ';
    }
  }
}

}  // namespace

// Takes the events of nlohmann's parser.
class Json::Builder {
 public:
  Json root;

  bool null() { return add(Kind::null), true; }
  bool boolean(bool value) { return add(Kind::boolean).integer_ = value, true; }
  bool number_integer(int64_t value) { return add(Kind::integer).integer_ = value, true; }
  bool number_unsigned(uint64_t value) { return add(Kind::integer).integer_ = value, true; }
  bool string(std::string& value) { return add(Kind::string).string_ = std::move(value), true; }
  bool key(std::string& name) { return open_.back()->keys_.push_back(std::move(name)), true; }
  bool start_object(size_t /*count*/) { return open(Kind::object); }
  bool start_array(size_t /*count*/) { return open(Kind::list); }
  bool end_object() { return open_.pop_back(), true; }
  bool end_array() { return open_.pop_back(), true; }
  static bool binary(nlohmann::json::binary_t& /*bytes*/) { return false; }

  // An integer beyond 64 bits comes here too.
  bool number_float(double value, const std::string& written) {
    if (written.size() > kMostDigits || written.find_first_not_of("-0123456789") < written.size()) {
      return add(Kind::real).real_ = value, true;
    }
    Int& number = add(Kind::integer).integer_;
    for (const char digit : written) number = digit == '-' ? 0 : 10 * number + (digit - '0');
    if (value < 0) number = -number;
    return true;
  }

  static bool parse_error(size_t byte, const std::string& /*token*/, const std::exception& /*e*/) {
    fail(GLASSRT_ERROR_FILE, "its JSON is invalid at byte ", byte);
  }

 private:
  Json& add(Kind kind) {
    Json& added = open_.empty() ? root : open_.back()->items_.emplace_back();
    added.kind_ = kind;
    return added;
  }

  bool open(Kind kind) {
    expect(open_.size() < kDeepestJson, "its JSON is nested too deeply");
    open_.push_back(&add(kind));
    return true;
  }

  std::vector<Json*> open_;
};

Json Json::parse(std::string source) {
  replace_non_finite(source);
  Builder builder;
  nlohmann::json::sax_parse(source.data(), source.data() + source.size(), &builder);
  return std::move(builder.root);
}

void Json::check_kind(Kind wanted, const char* name) const {
  expect(kind_ == wanted, "its JSON has something else where ", name, " belongs");
}

bool Json::boolean() const {
  check_kind(Kind::boolean, "a bool");
  return integer_ != 0;
}

Int Json::wide() const {
  if (kind_ != Kind::boolean) check_kind(Kind::integer, "an integer");
  return integer_;
}

int64_t Json::integer() const { return narrow(wide()); }

double Json::real() const { return kind_ == Kind::real ? real_ : static_cast<double>(wide()); }

const std::string& Json::string() const {
  check_kind(Kind::string, "a string");
  return string_;
}

std::span<const Json> Json::list() const {
  check_kind(Kind::list, "a list");
  return items_;
}

std::span<const std::string> Json::keys() const {
  check_kind(Kind::object, "an object");
  return keys_;
}

std::span<const Json> Json::values() const {
  check_kind(Kind::object, "an object");
  return items_;
}

const Json* Json::find(std::string_view key) const {
  for (size_t i = keys().size(); i-- > 0;) {
    if (keys_[i] == key) return &items_[i];
  }
  return nullptr;
}

const Json& Json::operator[](std::string_view key) const {
  const Json* found = find(key);
  expect(found != nullptr, "it lacks '", key, "'");
  return *found;
}

const Json& Json::at(size_t position) const {
  expect(position < list().size(), "a list in its JSON is too short");
  return items_[position];
}

}  // namespace glassrt
