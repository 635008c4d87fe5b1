// A `glassrt` process that holds a builder's objects. glassrt/trt/remote.py is the other half.
#pragma once

#include <sys/types.h>

#include <memory>
#include <mutex>

#include "NvInfer.h"
#include "nvinfer/support/failures.h"
#include "nvinfer/support/value.h"

namespace glassrt::nvinfer {

class Session {
 public:
  explicit Session(nvinfer1::ILogger& logger);
  ~Session();
  Session(Session const&) = delete;
  Session& operator=(Session const&) = delete;

  // Until the result comes, it answers what the process asks of us. It throws on failure.
  Value request(Value const& message, nvinfer1::IInt8Calibrator* calibrator = nullptr);
  // Tells the process of the working folder, the GPU and the plugins that this one has by now.
  void catchUp();
  nvinfer1::ILogger& logger() const { return inUse_.logger; }

 private:
  void send(Value const& message);
  Value receive();
  void receiveExactly(char* data, size_t bytes);
  [[noreturn]] void failAsEnded();

  LoggerInUse inUse_;
  std::recursive_mutex mutex_;
  pid_t process_ = 0;
  int socket_ = -1;
};

// An object of glassrt.trt in that process, whose members it reaches by their names there.
// A failure is logged, and gives nothing.
class Remote {
 public:
  Remote(std::shared_ptr<Session> session, Value number)
      : session(std::move(session)), number(std::move(number)) {}

  Value get(char const* member) const noexcept;
  void set(char const* member, Value const& value) const noexcept;
  Value call(char const* method, Value const& arguments = list()) const noexcept;
  // As an argument.
  Value reference() const { return list("object", number); }
  void requireOurs(Remote const& other) const;
  // It lasts as long as this does.
  char const* kept(Value const& text) const noexcept;

  std::shared_ptr<Session> session;
  Value number;

 private:
  Value attempt(Value const& message) const noexcept;
  mutable std::vector<std::unique_ptr<std::string>> texts_;
};

template <typename T>
T valueOr(Value const& value, T otherwise) noexcept {
  return value.ifInteger() != nullptr ? static_cast<T>(*value.ifInteger()) : otherwise;
}

// As an argument. The other side has an enumeration of this name, with the same numbers.
template <typename Enum>
Value member(char const* enumeration, Enum value) {
  return list("enum", enumeration, value);
}

// The class for an object that a call gave, or null if it failed.
template <typename Made>
Made* made(Remote const& maker, Value const& number) {
  return number.isNothing() ? nullptr : new Made(maker.session, number);
}

}  // namespace glassrt::nvinfer
