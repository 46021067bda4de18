#pragma once

#include <chrono>
#include <string>
#include <string_view>

namespace pergola::lab {

// Sends this share of a chat request to our own server at `address`, reads nothing, and resets the connection after
// `delay`, as the machine of a client that was killed does. An HTTP library would close it in good order.
void drop_connection(const std::string& address, std::string_view body, double share, std::chrono::milliseconds delay);

}  // namespace pergola::lab
