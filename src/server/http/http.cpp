#include "server/http/http.h"

#include <fmt/format.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <array>
#include <atomic>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <charconv>
#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>

#include "core/error.h"
#include "core/strings.h"

namespace pergola::http {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast;
using asio::ip::tcp;
using boost::system::error_code;
using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

// A flag that poll() can watch.
class Signal {
 public:
  Signal() : descriptor_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (descriptor_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
  }
  Signal(const Signal&) = delete;
  Signal& operator=(const Signal&) = delete;
  ~Signal() { close(descriptor_); }

  int descriptor() const { return descriptor_; }
  void raise() const { eventfd_write(descriptor_, 1); }
  void clear() const {
    eventfd_t count = 0;
    eventfd_read(descriptor_, &count);
  }

 private:
  int descriptor_;
};

// What all connections of a listener share.
struct Commons {
  Limits limits;
  Listener::Handler handler;
  Signal closing;      // No new requests.
  Signal interrupted;  // Running requests must end.
  std::atomic<size_t> body_bytes = 0;
};

template <size_t count>
void poll_until(std::array<pollfd, count>& watched, Clock::time_point deadline) {
  while (true) {
    const auto left = std::chrono::ceil<milliseconds>(deadline - Clock::now()).count();
    if (poll(watched.data(), count, static_cast<int>(std::max<int64_t>(left, 0))) >= 0 || errno != EINTR) return;
  }
}

bool becomes_ready(tcp::socket& socket, short event, const Signal& abort, Clock::time_point deadline) {
  std::array<pollfd, 2> watched{{{socket.native_handle(), event, 0}, {abort.descriptor(), POLLIN, 0}}};
  poll_until(watched, deadline);
  return watched[0].revents != 0 && watched[1].revents == 0 && Clock::now() < deadline;
}

// Asio's blocking reads have no deadline; this stream, for Beast to read from, has one.
struct TimedReader {
  tcp::socket& socket;
  const Signal& abort;
  Clock::time_point deadline;

  template <typename Buffers>
  size_t read_some(const Buffers& buffers, error_code& error) {
    do {
      if (!becomes_ready(socket, POLLIN, abort, deadline)) {
        error = asio::error::timed_out;
        return 0;
      }
      const size_t size = socket.read_some(buffers, error);
      if (error != asio::error::would_block) return size;
    } while (true);
  }
  // Beast's stream concept asks for the throwing form too, and never calls it.
  template <typename Buffers>
  size_t read_some(const Buffers& buffers);
};

std::string percent_decode(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    unsigned byte = 0;
    const bool escaped = text[i] == '%' && i + 2 < text.size() &&
                         std::from_chars(&text[i + 1], &text[i + 2] + 1, byte, 16).ptr == &text[i + 2] + 1;
    decoded += escaped ? static_cast<char>(byte) : text[i];
    if (escaped) i += 2;
  }
  return decoded;
}

Request describe(const beast::http::request_header<>& header) {
  Request request;
  request.method = header.method_string();
  const std::string_view target = header.target();
  const size_t mark = std::min(target.find('?'), target.size());
  request.path = percent_decode(target.substr(0, mark));
  for (const std::string_view pair : split(target.substr(std::min(mark + 1, target.size())), '&')) {
    const size_t equals = std::min(pair.find('='), pair.size());
    request.parameters[percent_decode(pair.substr(0, equals))] =
        percent_decode(pair.substr(std::min(equals + 1, pair.size())));
  }
  for (const auto& field : header) request.headers.emplace(lower_case(field.name_string()), field.value());
  return request;
}

std::string status_line(int status) {
  const std::string_view reason = beast::http::obsolete_reason(beast::http::int_to_status(status));
  return fmt::format("HTTP/1.1 {} {}\r\n", status, reason);
}

// For faults found before there is a request to hand to the handler. `message` needs no JSON escapes.
std::string closing_refusal(int status, std::string_view message) {
  const std::string body = fmt::format(R"({{"error":{{"message":"{}","type":"{}","param":null,"code":{}}}}})", message,
                                       status < 500 ? "invalid_request_error" : "unavailable_error", status);
  return fmt::format("{}Connection: close\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n{}",
                     status_line(status), body.size(), body);
}

struct Connection {
  tcp::socket socket;
  Commons& commons;
  beast::flat_buffer buffer;
  std::shared_ptr<Signal> woken = std::make_shared<Signal>();

  void write(std::string_view bytes) {
    while (!bytes.empty()) {
      error_code error;
      bytes.remove_prefix(socket.write_some(asio::buffer(bytes), error));
      if (!error) continue;
      if (error != asio::error::would_block ||
          !becomes_ready(socket, POLLOUT, commons.interrupted, Clock::now() + commons.limits.stall)) {
        throw Departure();
      }
    }
  }

  // Closing with unread input resets the connection, and the client would lose the reply that says why.
  void close_gently() {
    error_code error;
    error = socket.shutdown(tcp::socket::shutdown_send, error);
    TimedReader reader{socket, commons.interrupted, Clock::now() + std::chrono::seconds(2)};
    std::array<char, 1 << 16> discarded;
    while (!error) reader.read_some(asio::buffer(discarded), error);
  }
};

class SocketExchange final : public Exchange {
 public:
  explicit SocketExchange(Connection& connection) : connection_(connection), commons_(connection.commons) {
    parser_.header_limit(commons_.limits.header_bytes);
    parser_.body_limit(boost::none);
  }
  SocketExchange(const SocketExchange&) = delete;
  SocketExchange& operator=(const SocketExchange&) = delete;
  ~SocketExchange() override { commons_.body_bytes -= charged_bytes_; }

  // Returns whether the connection can take another request.
  bool run() {
    TimedReader reader{connection_.socket, commons_.closing, Clock::now() + commons_.limits.idle};
    error_code error;
    beast::http::read_header(reader, connection_.buffer, parser_, error);
    if (error == asio::error::timed_out || error == beast::http::error::end_of_stream) return false;
    if (error) {
      connection_.write(error == beast::http::error::header_limit
                            ? closing_refusal(431, "the request's headers are too large")
                            : closing_refusal(400, "this is not a plain HTTP/1.1 request: " + error.message()));
    } else {
      request_ = describe(parser_.get());
      commons_.handler(*this);
      if (streaming_ && chunked()) connection_.write("0\r\n\r\n");
      if (reusable_) return true;
    }
    connection_.close_gently();
    return false;
  }

  const Request& request() const override { return request_; }

  std::string read_body() override {
    const size_t limit = commons_.limits.body_bytes;
    const auto too_large = [&] { return Refusal(413, fmt::format("the request's body is over {} bytes", limit)); };
    if (parser_.content_length().value_or(0) > limit) throw too_large();
    if (const auto encoding = request_.header("content-encoding"); !encoding.empty() && encoding != "identity") {
      throw Refusal(415, "compressed requests are not supported: leave out Content-Encoding");
    }
    charge(parser_.content_length().value_or(0));
    parser_.body_limit(limit);
    if (lower_case(request_.header("expect")) == "100-continue") connection_.write(status_line(100) + "\r\n");
    connection_.buffer.reserve(size_t{1} << 16);  // Beast reads no more at a time than the buffer holds.
    while (!parser_.is_done()) {
      TimedReader reader{connection_.socket, commons_.interrupted, Clock::now() + commons_.limits.stall};
      error_code error;
      beast::http::read_some(reader, connection_.buffer, parser_, error);
      if (error == beast::http::error::body_limit) throw too_large();
      if (error == asio::error::timed_out) throw Refusal(408, "the request's body stopped arriving");
      if (error) throw Refusal(400, "the request's body is malformed: " + error.message());
      charge(parser_.get().body().size());
    }
    return std::move(parser_.get().body());
  }

  void add_header(std::string_view name, std::string_view value) override {
    headers_ += fmt::format("{}: {}\r\n", name, value);
  }

  void send(int status, std::string_view content_type, std::string_view body) override {
    if (status != 204) {
      add_header("Content-Type", content_type);
      add_header("Content-Length", std::to_string(body.size()));
    }
    std::string bytes = head(status, true);
    if (request_.method != "HEAD") bytes += body;
    connection_.write(bytes);
  }

  void begin_stream() override {
    add_header("Content-Type", "text/event-stream");
    add_header("Cache-Control", "no-cache");
    add_header("X-Accel-Buffering", "no");  // Or nginx holds events back.
    if (chunked()) add_header("Transfer-Encoding", "chunked");
    streaming_ = true;
    connection_.write(head(200, chunked()));
  }

  void write(std::string_view bytes) override {
    if (bytes.empty()) return;  // An empty chunk would end the stream.
    if (!chunked()) return connection_.write(bytes);
    connection_.write(fmt::format("{:x}\r\n{}\r\n", bytes.size(), bytes));
  }

  bool streaming() const override { return streaming_; }

  bool wait(milliseconds timeout) override {
    std::array<pollfd, 3> watched{{{connection_.socket.native_handle(), POLLRDHUP, 0},
                                   {commons_.interrupted.descriptor(), POLLIN, 0},
                                   {connection_.woken->descriptor(), POLLIN, 0}}};
    poll_until(watched, Clock::now() + timeout);
    if (watched[0].revents != 0) throw Departure();
    if (watched[1].revents != 0) throw Refusal(503, "the server is shutting down");
    if (watched[2].revents == 0) return false;
    connection_.woken->clear();
    return true;
  }

  std::function<void()> waker() override {
    return [signal = connection_.woken] { signal->raise(); };
  }

 private:
  // nginx speaks HTTP/1.0 to its upstreams by default.
  bool chunked() const { return parser_.get().version() >= 11; }

  std::string head(int status, bool delimited) {
    reusable_ = delimited && parser_.is_done() && parser_.keep_alive();
    add_header("Connection", reusable_ ? "keep-alive" : "close");
    return status_line(status) + headers_ + "\r\n";
  }

  void charge(size_t body_bytes) {
    if (body_bytes <= charged_bytes_) return;
    const size_t more = body_bytes - std::exchange(charged_bytes_, body_bytes);
    if ((commons_.body_bytes += more) > commons_.limits.all_body_bytes) {
      throw Refusal(503, "the server holds too many large requests; try again shortly");
    }
  }

  Connection& connection_;
  Commons& commons_;
  beast::http::request_parser<beast::http::string_body> parser_;
  Request request_;
  std::string headers_;
  size_t charged_bytes_ = 0;
  bool streaming_ = false;
  bool reusable_ = false;
};

void converse(tcp::socket socket, Commons& commons) noexcept {
  try {
    socket.set_option(tcp::no_delay(true));
    socket.non_blocking(true);
    Connection connection{std::move(socket), commons};
    while (SocketExchange(connection).run()) {
    }
  } catch (const std::exception&) {
    return;  // The client is gone, and the handler has dealt with all that can be answered.
  }
}

}  // namespace

struct Listener::State {
  struct Worker {
    bool finished = false;
    std::jthread thread;
  };

  Commons commons;
  asio::io_context context;
  tcp::acceptor acceptor{context};
  tcp::endpoint endpoint;
  std::mutex mutex;
  std::condition_variable worker_finished;
  std::list<Worker> workers;
  std::jthread accepting;

  void admit(tcp::socket socket) {
    const std::lock_guard lock(mutex);
    workers.remove_if([](const Worker& worker) { return worker.finished; });
    if (std::ssize(workers) >= commons.limits.connections) {
      socket.write_some(asio::buffer(closing_refusal(503, "the server has too many connections")));
      return;
    }
    std::list<Worker> added(1);
    added.front().thread = std::jthread([this, &worker = added.front(), socket = std::move(socket)]() mutable {
      converse(std::move(socket), commons);
      const std::lock_guard finish_lock(mutex);
      worker.finished = true;
      worker_finished.notify_all();
    });
    workers.splice(workers.end(), added);
  }

  void accept_all() {
    while (true) {
      std::array<pollfd, 2> watched{{{acceptor.native_handle(), POLLIN, 0}, {commons.closing.descriptor(), POLLIN, 0}}};
      poll_until(watched, Clock::now() + std::chrono::hours(1));
      if (watched[1].revents != 0) return;
      try {
        if (watched[0].revents != 0) admit(acceptor.accept());
      } catch (const std::exception&) {
        std::this_thread::sleep_for(milliseconds(10));  // Out of descriptors or threads, until a connection ends.
      }
    }
  }
};

Listener::Listener(const std::string& host, int port, const Limits& limits) : state_(std::make_unique<State>()) {
  state_->commons.limits = limits;
  try {
    // "localhost" may resolve to ::1 first, where clients that were given 127.0.0.1 would not find it.
    const std::string address = lower_case(host) == "localhost" ? "127.0.0.1" : host;
    const auto found = tcp::resolver(state_->context).resolve(address, std::to_string(port), tcp::resolver::passive);
    state_->acceptor = tcp::acceptor(state_->context, found.begin()->endpoint());
    state_->acceptor.non_blocking(true);
    state_->endpoint = state_->acceptor.local_endpoint();
  } catch (const boost::system::system_error& error) {
    fail("cannot listen on {} port {}: {}; choose another with --host or --port", host, port, error.code().message());
  }
}

Listener::~Listener() { stop({}); }

int Listener::port() const { return state_->endpoint.port(); }

bool Listener::loopback() const { return state_->endpoint.address().is_loopback(); }

void Listener::start(Handler handler) {
  state_->commons.handler = std::move(handler);
  state_->accepting = std::jthread([this] { state_->accept_all(); });
}

void Listener::stop(milliseconds grace) {
  state_->commons.closing.raise();
  if (state_->accepting.joinable()) state_->accepting.join();
  error_code ignored;
  ignored = state_->acceptor.close(ignored);
  {
    std::unique_lock lock(state_->mutex);
    state_->worker_finished.wait_for(lock, grace,
                                     [&] { return std::ranges::all_of(state_->workers, &State::Worker::finished); });
  }
  state_->commons.interrupted.raise();
  state_->workers.clear();
}

bool is_loopback_authority(std::string_view authority) {
  const bool bracketed = authority.starts_with('[');
  const size_t end = bracketed ? authority.find(']') : std::min(authority.find(':'), authority.size());
  if (end == std::string_view::npos) return false;
  if (authority.find_first_not_of(":0123456789", end + (bracketed ? 1 : 0)) != std::string_view::npos) return false;
  const std::string name = lower_case(bracketed ? authority.substr(1, end - 1) : authority.substr(0, end));
  if (name == "localhost" || name.ends_with(".localhost")) return true;
  error_code error;
  const auto address = asio::ip::make_address(name, error);
  return !error && address.is_loopback();
}

}  // namespace pergola::http
