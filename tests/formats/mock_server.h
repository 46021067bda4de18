#pragma once

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include "core/error.h"

namespace pergola::testing {

// An HTTP server on a loopback port of its own, which answers one request to a connection.
class MockServer {
 public:
  // From the request's head to the raw answer.
  using Handler = std::function<std::string(const std::string& request)>;

  explicit MockServer(Handler handler) : listener_(socket(AF_INET, SOCK_STREAM, 0)) {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    if (bind(listener_, generic, size) != 0 || listen(listener_, 8) != 0 ||
        getsockname(listener_, generic, &size) != 0) {
      fail("cannot listen on the loopback interface");
    }
    url_ = "http://127.0.0.1:" + std::to_string(ntohs(address.sin_port));
    thread_ = std::jthread([this, handler = std::move(handler)] {
      for (int connection = 0; (connection = accept(listener_, nullptr, nullptr)) >= 0; close(connection)) {
        std::string request;
        for (char letter = 0; !request.ends_with("\r\n\r\n") && read(connection, &letter, 1) == 1;) request += letter;
        {
          const std::lock_guard lock(mutex_);
          log_ += request;
        }
        const std::string answer = handler(request);
        send(connection, answer.data(), answer.size(), MSG_NOSIGNAL);
      }
    });
  }

  ~MockServer() {
    shutdown(listener_, SHUT_RDWR);
    thread_.join();
    close(listener_);
  }

  const std::string& url() const { return url_; }

  // The requests since the last call.
  std::string take_log() {
    const std::lock_guard lock(mutex_);
    return std::exchange(log_, "");
  }

  static std::string answer(int status, const std::string& body = "", const std::string& headers = "") {
    return "HTTP/1.1 " + std::to_string(status) + " X\r\nConnection: close\r\n" + headers +
           "Content-Length: " + std::to_string(body.size()) + "\r\n\r\n" + body;
  }

 private:
  int listener_;
  std::string url_;
  std::mutex mutex_;
  std::string log_;
  std::jthread thread_;
};

}  // namespace pergola::testing
