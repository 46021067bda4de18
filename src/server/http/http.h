#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>

// HTTP/1.1 with a thread for each connection. Handlers are plain blocking code, and a slow client holds up only its
// own.
namespace pergola::http {

struct Limits {
  int connections = 400;
  size_t header_bytes = size_t{64} << 10;
  size_t body_bytes = size_t{128} << 20;
  size_t all_body_bytes = size_t{1} << 30;  // Of all requests in flight.
  std::chrono::seconds idle{120};           // For a request's headers to arrive whole.
  std::chrono::seconds stall{60};           // For a body or a reply to make progress.
};

struct Request {
  using Fields = std::map<std::string, std::string, std::less<>>;

  std::string method;
  std::string path;  // Percent-decoded, without the query.
  Fields parameters;
  Fields headers;  // Names in lower case.

  // Empty where absent.
  std::string_view header(std::string_view name) const { return find(headers, name); }
  std::string_view parameter(std::string_view name) const { return find(parameters, name); }

 private:
  static std::string_view find(const Fields& fields, std::string_view name) {
    const auto found = fields.find(name);
    return found == fields.end() ? std::string_view() : found->second;
  }
};

// A request that is answered with this status and message.
class Refusal : public std::runtime_error {
 public:
  Refusal(int status, const std::string& message) : std::runtime_error(message), status_(status) {}
  int status() const { return status_; }

 private:
  int status_;
};

// The client has left or stopped reading, so nothing more can be said to it.
class Departure : public std::runtime_error {
 public:
  Departure() : std::runtime_error("the client left") {}
};

// One request and its reply.
class Exchange {
 public:
  virtual ~Exchange() = default;

  virtual const Request& request() const = 0;
  // The body stays on the wire until asked for, so that a refused request costs no memory.
  virtual std::string read_body() = 0;

  virtual void add_header(std::string_view name, std::string_view value) = 0;
  virtual void send(int status, std::string_view content_type, std::string_view body) = 0;
  // Starts a 200 reply of server-sent events, which ends when the handler returns.
  virtual void begin_stream() = 0;
  virtual void write(std::string_view bytes) = 0;
  virtual bool streaming() const = 0;

  // Sleeps until woken (true) or `timeout` (false). Throws Departure as soon as the client leaves, and a Refusal when
  // the server is stopping.
  virtual bool wait(std::chrono::milliseconds timeout) = 0;
  // Ends the current or the next wait. It never blocks, and may be called from any thread, even after the exchange.
  virtual std::function<void()> waker() = 0;
};

class Listener {
 public:
  using Handler = std::function<void(Exchange&)>;

  // Binds at once; port 0 takes a free one. Connections wait until `start`.
  Listener(const std::string& host, int port, const Limits& limits);
  ~Listener();

  int port() const;
  bool loopback() const;

  void start(Handler handler);
  // Stops accepting, gives running requests `grace` to finish, interrupts the rest and waits for them.
  void stop(std::chrono::milliseconds grace);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Whether a Host header or an origin's authority names this machine: localhost or a loopback address, with any port.
bool is_loopback_authority(std::string_view authority);

}  // namespace pergola::http
