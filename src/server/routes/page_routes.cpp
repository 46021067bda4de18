#include <nlohmann/json.hpp>

#include "server/page/assets.h"
#include "server/page/markdown.h"
#include "server/routes/routes.h"

namespace pergola::server {
namespace {

// Whatever a model writes, the page can run no other script and reach no other server.
constexpr std::string_view content_security_policy =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

Route asset_route(std::string path, std::string_view content_type, std::string_view bytes) {
  const auto send = [=](const Call& call) {
    call.exchange.add_header("Content-Security-Policy", content_security_policy);
    call.exchange.add_header("Cache-Control", "no-cache");
    call.exchange.send(200, content_type, bytes);
  };
  return {"GET", std::move(path), send, Clearance::anyone};
}

void markdown(const Call& call) {
  const Json json = call.read_json();
  const std::optional<std::string> html = render_markdown(Field(json)["text"].text());
  if (!html) throw http::Refusal(413, "the text is too long or too intricate to format");
  call.send_json({{"html", *html}});
}

}  // namespace

std::vector<Route> page_routes() {
  return {
      asset_route("/", "text/html; charset=utf-8", assets::index_html),
      asset_route("/chat.css", "text/css; charset=utf-8", assets::chat_css),
      asset_route("/chat.js", "text/javascript; charset=utf-8", assets::chat_js),
      asset_route("/icon.svg", "image/svg+xml", assets::icon_svg),
      {"POST", "/markdown", markdown},
  };
}

}  // namespace pergola::server
