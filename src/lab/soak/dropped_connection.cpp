#include "lab/soak/dropped_connection.h"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <thread>

#include "core/error.h"

namespace pergola::lab {

void drop_connection(const std::string& address, std::string_view body, double share, std::chrono::milliseconds delay) {
  std::string bytes = fmt::format(
      "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{}", body.size(), body);
  bytes.resize(static_cast<size_t>(share * static_cast<double>(bytes.size())));
  const auto port = static_cast<uint16_t>(std::stoi(address.substr(address.rfind(':') + 1)));
  const sockaddr_in server{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  const linger reset{.l_onoff = 1, .l_linger = 0};

  const int connection = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const bool sent = setsockopt(connection, SOL_SOCKET, SO_LINGER, &reset, sizeof(reset)) == 0 &&
                    connect(connection, reinterpret_cast<const sockaddr*>(&server), sizeof(server)) == 0 &&
                    send(connection, bytes.data(), bytes.size(), MSG_NOSIGNAL) >= 0;
  const int error = errno;
  std::this_thread::sleep_for(delay);
  close(connection);
  if (!sent) fail("cannot send to {}: {}", address, std::generic_category().message(error));
}

}  // namespace pergola::lab
