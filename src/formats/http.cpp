#include "formats/http.h"

#include <curl/curl.h>
#include <dlfcn.h>
#include <fmt/format.h>

#include <cstdlib>
#include <exception>
#include <memory>

#include "core/strings.h"

namespace pergola {
namespace {

constexpr size_t longest_refusal = 4096;

// Loaded on first use: linked, libcurl's own dependencies would quadruple the size of an installation.
class Curl {
  void* library_ = dlopen("libcurl.so.4", RTLD_NOW | RTLD_LOCAL);

  template <typename Function>
  Function* load(const char* name) const {
    void* symbol = library_ == nullptr ? nullptr : dlsym(library_, name);
    if (symbol == nullptr) fail("HTTP requests need libcurl.so.4: install your distribution's curl package");
    return reinterpret_cast<Function*>(symbol);
  }

 public:
  Curl() { load<decltype(curl_global_init)>("curl_global_init")(CURL_GLOBAL_DEFAULT); }

  decltype(&curl_easy_init) create = load<decltype(curl_easy_init)>("curl_easy_init");
  decltype(&curl_easy_cleanup) destroy = load<decltype(curl_easy_cleanup)>("curl_easy_cleanup");
  decltype(&curl_easy_setopt) set = load<decltype(curl_easy_setopt)>("curl_easy_setopt");
  decltype(&curl_easy_getinfo) get = load<decltype(curl_easy_getinfo)>("curl_easy_getinfo");
  decltype(&curl_easy_perform) perform = load<decltype(curl_easy_perform)>("curl_easy_perform");
  decltype(&curl_easy_strerror) explain = load<decltype(curl_easy_strerror)>("curl_easy_strerror");
};

const Curl& curl() {
  static const Curl instance;
  return instance;
}

struct Transfer {
  const HttpRequest& request;
  CURL* handle;
  HttpAnswer answer;
  std::exception_ptr failure;

  int status() const {
    long code = 0;
    curl().get(handle, CURLINFO_RESPONSE_CODE, &code);
    return static_cast<int>(code);
  }

  // Exceptions must not pass through libcurl.
  template <typename Action>
  bool attempt(const Action& action) {
    try {
      if (!failure) action();
    } catch (...) {
      failure = std::current_exception();
    }
    return !failure;
  }
};

size_t receive_body(char* data, size_t /*one*/, size_t size, void* context) {
  auto& transfer = *static_cast<Transfer*>(context);
  const int status = transfer.status();
  if (status / 100 == 2) return transfer.attempt([&] { transfer.request.on_body(status, {data, size}); }) ? size : 0;
  if (transfer.answer.refusal.size() < longest_refusal) transfer.answer.refusal.append(data, size);
  return size;
}

size_t receive_header(char* data, size_t /*one*/, size_t size, void* context) {
  const std::string_view line(data, size);
  if (!lower_case(line).starts_with("link:")) return size;
  for (const std::string_view link : split(line, '<')) {
    if (link.find("rel=\"next\"") == std::string_view::npos) continue;
    static_cast<Transfer*>(context)->answer.next_page = link.substr(0, link.find('>'));
  }
  return size;
}

int report_wait(void* context, curl_off_t /*total*/, curl_off_t /*done*/, curl_off_t /*to_send*/, curl_off_t /*sent*/) {
  auto& transfer = *static_cast<Transfer*>(context);
  return !transfer.request.on_wait || transfer.attempt(transfer.request.on_wait) ? 0 : 1;
}

}  // namespace

HttpAnswer http_exchange(const HttpRequest& request) {
  const std::unique_ptr<CURL, decltype(Curl::destroy)> handle(curl().create(), curl().destroy);
  Transfer transfer{request, handle.get()};
  const auto set = [&](CURLoption option, auto value) { curl().set(handle.get(), option, value); };
  set(CURLOPT_URL, request.url.c_str());
  set(CURLOPT_PROTOCOLS_STR, request.url.starts_with("http:") ? "http,https" : "https");
  set(CURLOPT_FOLLOWLOCATION, request.json.empty() ? 1L : 0L);
  set(CURLOPT_MAXREDIRS, 10L);
  set(CURLOPT_USERAGENT, "pergola");
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_BUFFERSIZE, 512L << 10);
  set(CURLOPT_CONNECTTIMEOUT, 15L);
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_LOW_SPEED_TIME, static_cast<long>(request.silence_seconds));
  set(CURLOPT_WRITEFUNCTION, receive_body);
  set(CURLOPT_WRITEDATA, &transfer);
  set(CURLOPT_HEADERFUNCTION, receive_header);
  set(CURLOPT_HEADERDATA, &transfer);
  set(CURLOPT_XFERINFOFUNCTION, report_wait);
  set(CURLOPT_XFERINFODATA, &transfer);
  set(CURLOPT_NOPROGRESS, 0L);
  if (request.first_byte > 0) set(CURLOPT_RANGE, fmt::format("{}-", request.first_byte).c_str());
  // A proxy would reach its own loopback, not ours.
  for (const char* start : {"http://127.", "http://localhost:", "http://localhost/", "http://[::1]"}) {
    if (request.url.starts_with(start)) set(CURLOPT_PROXY, "");
  }
  // Without the empty Expect, a large body would wait for the server's consent.
  std::string type = "Content-Type: application/json";
  std::string expectation = "Expect:";
  curl_slist last_header{expectation.data(), nullptr};
  curl_slist headers{type.data(), &last_header};
  if (!request.json.empty()) {
    set(CURLOPT_HTTPHEADER, &headers);
    set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request.json.size()));
    set(CURLOPT_POSTFIELDS, request.json.data());
  }
  if (!request.token.empty()) {
    set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set(CURLOPT_XOAUTH2_BEARER, request.token.c_str());
  }
  for (const char* variable : {"SSL_CERT_FILE", "CURL_CA_BUNDLE"}) {
    if (const char* path = std::getenv(variable); path != nullptr && *path != 0) set(CURLOPT_CAINFO, path);
  }

  const CURLcode result = curl().perform(handle.get());
  if (transfer.failure) std::rethrow_exception(transfer.failure);
  if (result != CURLE_OK) throw NetworkError(curl().explain(result));
  transfer.answer.status = transfer.status();
  return transfer.answer;
}

HttpAnswer http_get(const HttpRequest& request) {
  HttpAnswer answer = http_exchange(request);
  const int status = answer.status;
  if (status >= 500 || status == 408 || status == 429) throw NetworkError(fmt::format("HTTP status {}", status));
  return answer;
}

std::string escape_url(std::string_view text, std::string_view kept) {
  std::string escaped;
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    const bool is_plain = (byte < 128 && std::isalnum(byte) != 0) || letter == '-' || letter == '.' || letter == '_' ||
                          kept.find(letter) != std::string_view::npos;
    escaped += is_plain ? std::string(1, letter) : fmt::format("%{:02X}", byte);
  }
  return escaped;
}

}  // namespace pergola
