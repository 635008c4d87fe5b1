#include "nvinfer/building/session.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <fstream>
#include <system_error>
#include <utility>

#include "nvinfer/plugins/questions.h"
#include "nvinfer/plugins/registry.h"
#include "nvinfer/support/driver.h"

namespace glassrt::nvinfer {
namespace {

constexpr int kChildSocket = 3;

// GLASSRT_COMMAND; or the one that `glassrt config` left beside this library; or the PATH's.
std::vector<std::string> command() {
  char const* chosen = std::getenv("GLASSRT_COMMAND");  // NOLINT(concurrency-mt-unsafe)
  if (chosen != nullptr && *chosen != 0) return {chosen};
  Dl_info own{};
  dladdr(&kChildSocket, &own);
  std::string const path = own.dli_fname;
  std::ifstream file(path.substr(0, path.rfind('/') + 1) + "glassrt-command");
  std::vector<std::string> words;
  for (std::string word; std::getline(file, word, '\0');) words.push_back(word);
  if (words.empty() || access(words[0].c_str(), X_OK) != 0) return {"glassrt"};
  return words;
}

pid_t start(int socket) {
  std::vector<std::string> words = command();
  words.emplace_back("remote-builder");
  std::vector<char*> arguments(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, socket, kChildSocket);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  pid_t process = 0;
  int const error =
      posix_spawnp(&process, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    fail("building needs the glassrt command, and " + words[0] +
         " cannot be started: " + std::system_category().message(error) +
         ". Put it on the PATH, or set GLASSRT_COMMAND to its path");
  }
  return process;
}

// Nothing if there are no more. Else each input's address.
Value nextBatch(nvinfer1::IInt8Calibrator& calibrator, Value const& inputs) {
  std::vector<char const*> names;
  for (Value const& name : inputs.items()) names.push_back(name.bytes().c_str());
  std::vector<void*> addresses(names.size());
  if (!calibrator.getBatch(addresses.data(), names.data(), static_cast<int32_t>(names.size())))
    return {};
  Sizes numbers;
  for (void* address : addresses) numbers.push_back(reinterpret_cast<int64_t>(address));
  return numbers;
}

Value forCalibration(nvinfer1::IInt8Calibrator* calibrator, Value const& message) {
  if (calibrator == nullptr) fail("there is no calibrator");
  std::string const& topic = message[0].bytes();
  if (topic == "algorithm") return calibrator->getAlgorithm();
  if (topic == "batch") return nextBatch(*calibrator, message[1]);
  if (topic == "memory") {
    return driver::read(reinterpret_cast<void*>(message[1].integer()), message[2].integer());
  }
  if (topic == "write cache") {
    calibrator->writeCalibrationCache(message[1].bytes().data(), message[1].bytes().size());
    return {};
  }
  size_t length = 0;
  auto const* cache = static_cast<char const*>(calibrator->readCalibrationCache(length));
  return cache != nullptr ? std::string(cache, length) : Value();
}

}  // namespace

Session::Session(nvinfer1::ILogger& logger) : inUse_(logger) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    fail("cannot start the glassrt command: " + std::system_category().message(errno));
  }
  socket_ = ends[0];
  try {
    process_ = start(ends[1]);
  } catch (...) {
    close(ends[0]);
    close(ends[1]);
    throw;
  }
  close(ends[1]);
}

// The process ends when its socket does.
Session::~Session() {
  shutdown(socket_, SHUT_RDWR);
  close(socket_);
  while (process_ != 0 && waitpid(process_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

Value Session::request(Value const& message, nvinfer1::IInt8Calibrator* calibrator) {
  std::lock_guard const lock(mutex_);
  send(message);
  while (true) {
    Value reply = receive();
    std::string const& kind = reply[0].bytes();
    if (kind == "result") return reply[1];
    if (kind == "error") fail(reply[1].bytes());
    if (kind == "log") {
      logger().log(reply[1].as<Severity>(), reply[2].bytes().c_str());
    } else if (kind == "plugin") {
      send(answerTo(reply[1]));
    } else {
      Value answer;
      try {
        answer = list(true, forCalibration(calibrator, reply));
      } catch (std::exception const& error) {
        answer = list(false, error.what());
      }
      send(answer);
    }
  }
}

void Session::catchUp() {
  std::vector<std::string> const paths = Registry::instance().librariesWithOurAbi();
  std::array<char, PATH_MAX> folder{};
  request(list("catch up", getcwd(folder.data(), folder.size()), driver::currentGpu().value_or(0),
               Value::List(paths.begin(), paths.end())));
}

// Our messages go without their length, and the process's come after theirs.
void Session::send(Value const& message) {
  std::string data;
  message.encodeInto(data);
  for (std::string_view rest = data; !rest.empty();) {
    ssize_t const sent = ::send(socket_, rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) failAsEnded();
    rest.remove_prefix(std::max<ssize_t>(sent, 0));
  }
}

Value Session::receive() {
  uint64_t bytes = 0;
  receiveExactly(reinterpret_cast<char*>(&bytes), sizeof bytes);
  std::string data(bytes, 0);
  receiveExactly(data.data(), bytes);
  return Value::decoded(data);
}

void Session::receiveExactly(char* data, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    ssize_t const count = recv(socket_, data + done, bytes - done, 0);
    if (count == 0 || (count < 0 && errno != EINTR)) failAsEnded();
    done += std::max<ssize_t>(count, 0);
  }
}

void Session::failAsEnded() {
  int status = 0;
  std::string how;
  shutdown(socket_, SHUT_RDWR);
  if (process_ != 0 && waitpid(std::exchange(process_, 0), &status, 0) > 0) {
    how = WIFSIGNALED(status) ? " by signal " + std::to_string(WTERMSIG(status))
                              : " with status " + std::to_string(WEXITSTATUS(status));
  }
  fail("the glassrt command that builds engines has ended" + how);
}

Value Remote::attempt(Value const& message) const noexcept {
  return logged(session->logger(), Value(), [&] { return session->request(message); });
}

Value Remote::get(char const* member) const noexcept {
  return attempt(list("get", number, member));
}

void Remote::set(char const* member, Value const& value) const noexcept {
  attempt(list("set", number, member, value));
}

Value Remote::call(char const* method, Value const& arguments) const noexcept {
  return attempt(list("call", number, method, arguments));
}

void Remote::requireOurs(Remote const& other) const {
  if (other.session != session) fail("a network, its config and its profiles need one builder");
}

char const* Remote::kept(Value const& text) const noexcept {
  if (text.isNothing()) return "";
  for (auto const& old : texts_) {
    if (*old == text.bytes()) return old->c_str();
  }
  return texts_.emplace_back(std::make_unique<std::string>(text.bytes()))->c_str();
}

}  // namespace glassrt::nvinfer
