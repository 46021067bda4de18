#include "formats/hub_client.h"

#include <fmt/format.h>
#include <openssl/evp.h>
#include <sys/file.h>

#include <chrono>
#include <nlohmann/json.hpp>
#include <optional>
#include <thread>

#include "core/file.h"
#include "core/mapped_file.h"
#include "core/strings.h"

namespace pergola {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr size_t git_hash_length = 40;

bool is_hash(std::string_view text) {
  return (text.size() == git_hash_length || text.size() == 64) &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

// Zero if there is no such file.
uint64_t size_on_disk(const fs::path& path) {
  std::error_code error;
  const uint64_t size = fs::file_size(path, error);
  return error ? 0 : size;
}

bool is_whole(const fs::path& path, const HubFile& file) { return fs::exists(path) && size_on_disk(path) == file.size; }

// Calls `tick` all the while, so that the user can stop it.
void pause(int milliseconds, const std::function<void()>& tick) {
  for (; milliseconds > 0; milliseconds -= 50) {
    std::this_thread::sleep_for(std::chrono::milliseconds(std::min(milliseconds, 50)));
    tick();
  }
}

template <typename Read>
auto read_answer(const std::string& endpoint, const Read& read) {
  try {
    return read();
  } catch (const Json::exception&) {
    throw NetworkError(fmt::format("{} does not answer as a model hub does", endpoint));
  }
}

// A blob on its way into the cache. Its bytes are hashed as they come, those of an earlier attempt first.
class PartialBlob {
 public:
  PartialBlob(const fs::path& path, const HubFile& source)
      : source_(source), file_(path, O_WRONLY | O_CREAT | O_APPEND), hasher_(new_hasher()) {
    const MappedFile earlier(path);
    if (earlier.text().size() > source.size) {
      restart();
    } else {
      hasher_.add(earlier.text());
      size_ = earlier.text().size();
    }
  }

  uint64_t size() const { return size_; }

  void append(std::string_view piece) {
    if (piece.size() > source_.size - size_) fail("the hub sent more of {} than it had announced", source_.path);
    file_.write(piece);
    hasher_.add(piece);
    size_ += piece.size();
  }

  void restart() {
    file_.resize(0);
    hasher_ = new_hasher();
    size_ = 0;
  }

  // Starts again if the hash is wrong.
  bool verify() {
    if (hasher_.finish() == source_.hash) {
      file_.flush();
      return true;
    }
    restart();
    return false;
  }

 private:
  FileHasher new_hasher() const { return {source_.hash.size() == git_hash_length, source_.size}; }

  const HubFile& source_;
  File file_;
  FileHasher hasher_;
  uint64_t size_ = 0;
};

}  // namespace

bool is_safe_path(std::string_view path) {
  const auto is_unsafe = [](std::string_view part) { return part.empty() || part == "." || part == ".."; };
  return !path.empty() && path.find('\0') == std::string_view::npos &&
         std::ranges::none_of(split(path, '/'), is_unsafe);
}

FileHasher::FileHasher(bool git_hash, uint64_t size) : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  EVP_DigestInit_ex(static_cast<EVP_MD_CTX*>(context_.get()), git_hash ? EVP_sha1() : EVP_sha256(), nullptr);
  if (git_hash) add("blob " + std::to_string(size) + '\0');
}

void FileHasher::add(std::string_view piece) {
  EVP_DigestUpdate(static_cast<EVP_MD_CTX*>(context_.get()), piece.data(), piece.size());
}

std::string FileHasher::finish() {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned size = 0;
  EVP_DigestFinal_ex(static_cast<EVP_MD_CTX*>(context_.get()), digest.data(), &size);
  std::string text;
  for (unsigned index = 0; index < size; ++index) text += fmt::format("{:02x}", digest[index]);
  return text;
}

HubRepository::HubRepository(std::string name, const HubOptions& options)
    : name_(std::move(name)),
      options_(options),
      folder_(options.cache / ("models--" + std::string(name_).replace(name_.find('/'), 1, "--"))) {}

void HubRepository::notify(const std::string& sentence) const {
  if (options_.notice) options_.notice(sentence);
}

void HubRepository::check_status(int status, const std::string& what) const {
  if (status / 100 == 2) return;
  const char* advice = "";
  if (status == 401 || status == 403) {
    advice = options_.token.empty() ? ": check the name and, if the model is private or gated, set HF_TOKEN"
                                    : ": check the name, and that your token (HF_TOKEN) may read the model";
  }
  throw HubRefusal(fmt::format("{} {} {} (HTTP {}){}", options_.endpoint, status == 404 ? "does not have" : "refuses",
                               what, status, advice));
}

std::string HubRepository::fetch_text(const std::string& url, std::string* next_page) const {
  if (options_.offline) throw NetworkError(fmt::format("{} is not in the cache, and HF_HUB_OFFLINE is set", name_));
  // Few attempts: a user without a network should learn so at once.
  for (int attempt = 1;; ++attempt) {
    try {
      std::string text;
      const HttpAnswer answer = http_get({url, options_.token, 0, [&](int, std::string_view piece) {
                                            if (text.size() > 64 << 20) fail("the hub's answer has no end");
                                            text += piece;
                                          }});
      check_status(answer.status, name_);
      if (next_page != nullptr) *next_page = answer.next_page;
      return text;
    } catch (const NetworkError& error) {
      if (attempt == 2) throw NetworkError(fmt::format("cannot reach {}: {}", options_.endpoint, error.what()));
      pause(options_.first_retry_milliseconds, [] {});
    }
  }
}

HubRevision HubRepository::list(const std::string& branch) const {
  return read_answer(options_.endpoint, [&] {
    const std::string base = options_.endpoint + "/api/models/" + name_;
    HubRevision revision{Json::parse(fetch_text(base + "/revision/" + escape_url(branch))).at("sha")};
    if (!is_hash(revision.commit)) fail("the hub gives {} an impossible commit", name_);
    std::string page = base + "/tree/" + revision.commit + "?recursive=true";
    // The token goes with every page, so only the hub's own are followed.
    for (int count = 0; page.starts_with(options_.endpoint + "/") && count < 1000; ++count) {
      for (const Json& entry : Json::parse(fetch_text(std::string(page), &page))) {
        if (entry.at("type") != "file") continue;
        HubFile file{entry.at("path"), entry.at("size"), (entry.contains("lfs") ? entry.at("lfs") : entry).at("oid")};
        if (!is_safe_path(file.path)) fail("the hub lists the impossible file {} for {}", file.path, name_);
        revision.files.push_back(std::move(file));
      }
    }
    if (!page.empty()) fail("the hub's list of the files of {} is incomplete", name_);
    return revision;
  });
}

std::vector<std::string> HubRepository::branches() const {
  return read_answer(options_.endpoint, [&] {
    const Json references = Json::parse(fetch_text(options_.endpoint + "/api/models/" + name_ + "/refs"));
    std::vector<std::string> names;
    for (const Json& branch : references.at("branches")) names.push_back(branch.at("name"));
    return names;
  });
}

void HubRepository::fetch_blob(const std::string& commit, const HubFile& file, const PullProgress& before) const {
  const fs::path blob = folder_ / "blobs" / file.hash;
  const fs::path partial_path = blob.string() + ".incomplete";
  const auto report = [&](uint64_t done) {
    if (options_.progress) options_.progress({file.path, before.done_bytes + done, before.total_bytes});
  };

  const fs::path locks = options_.cache / ".locks" / folder_.filename();
  fs::create_directories(locks);
  const File lock(locks / (file.hash + ".lock"), O_RDWR | O_CREAT);
  for (bool told = false; flock(lock.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; told = true) {
    if (!told) notify(fmt::format("Waiting for another download of {}.", file.path));
    pause(50, [&] { report(size_on_disk(partial_path)); });
  }
  if (is_whole(blob, file)) return report(file.size);

  PartialBlob partial(partial_path, file);
  const auto fetch_rest = [&] {
    bool started = false;
    const auto on_body = [&](int status, std::string_view piece) {
      if (!std::exchange(started, true) && status != 206) partial.restart();
      partial.append(piece);
      report(partial.size());
    };
    const std::string url =
        fmt::format("{}/{}/resolve/{}/{}", options_.endpoint, name_, commit, escape_url(file.path, "/"));
    check_status(http_get({url, options_.token, partial.size(), on_body, [&] { report(partial.size()); }}).status,
                 file.path + " of " + name_);
    if (partial.size() < file.size) throw NetworkError("the connection ended early");
  };
  uint64_t furthest = partial.size();
  bool was_damaged = false;
  for (int failures = 0;;) {
    try {
      if (partial.size() < file.size) fetch_rest();
      if (partial.verify()) break;
      if (std::exchange(was_damaged, true)) fail("{} of {} arrived damaged twice: its hash is wrong", file.path, name_);
      notify(fmt::format("The hash of {} is wrong; downloading it again.", file.path));
      furthest = 0;
    } catch (const NetworkError& error) {
      failures = partial.size() > furthest ? 1 : failures + 1;
      furthest = std::max(furthest, partial.size());
      if (failures >= options_.attempts) {
        throw NetworkError(fmt::format("cannot download {}: {}. The same command resumes it", file.path, error.what()));
      }
      notify(fmt::format("The download of {} was interrupted ({}); resuming.", file.path, error.what()));
      pause(options_.first_retry_milliseconds << std::min(failures - 1, 6), [&] { report(partial.size()); });
    }
  }
  fs::rename(partial_path, blob);
}

fs::path HubRepository::download(const std::string& branch, const HubRevision& revision) const {
  const fs::path snapshot = folder_ / "snapshots" / revision.commit;
  std::vector<HubFile> missing;
  PullProgress progress;
  uint64_t needed_bytes = 0;
  for (const HubFile& file : revision.files) {
    // The hub hides the hashes of a gated model from those who may not read it.
    if (!is_hash(file.hash)) check_status(403, file.path + " of " + name_);
    const fs::path blob = folder_ / "blobs" / file.hash;
    if (is_whole(blob, file) || is_whole(snapshot / file.path, file)) continue;
    missing.push_back(file);
    progress.total_bytes += file.size;
    needed_bytes += file.size - std::min(file.size, size_on_disk(blob.string() + ".incomplete"));
  }
  fs::create_directories(folder_ / "blobs");
  if (const uint64_t free_bytes = fs::space(folder_).available; needed_bytes > free_bytes) {
    fail("{} needs {:.2f} GB more, but {} has {:.2f} GB free: make room, or set HF_HOME to a folder on another disk",
         name_, static_cast<double>(needed_bytes) / 1e9, options_.cache.string(),
         static_cast<double>(free_bytes) / 1e9);
  }
  for (const HubFile& file : missing) {
    fetch_blob(revision.commit, file, progress);
    progress.done_bytes += file.size;
  }

  for (const HubFile& file : revision.files) {
    const fs::path link = snapshot / file.path;
    if (is_whole(link, file)) continue;
    fs::create_directories(link.parent_path());
    if (fs::is_regular_file(fs::symlink_status(link))) fs::remove(link);
    std::error_code error;
    fs::create_symlink((folder_ / "blobs" / file.hash).lexically_relative(link.parent_path()), link, error);
    // Another pull may have been first. A disk without symbolic links keeps the file itself in the snapshot.
    if (error && error != std::errc::file_exists) fs::rename(folder_ / "blobs" / file.hash, link);
  }
  // Last, so that a branch never points to half a snapshot.
  const fs::path reference = folder_ / "refs" / branch;
  fs::create_directories(reference.parent_path());
  replace_file(reference, revision.commit);
  return snapshot;
}

fs::path HubRepository::cached_snapshot(const std::string& branch) const {
  const fs::path reference = folder_ / "refs" / branch;
  const std::string commit = fs::is_regular_file(reference) ? std::string(trim(MappedFile(reference).text())) : branch;
  const fs::path snapshot = folder_ / "snapshots" / commit;
  return is_hash(commit) && fs::is_directory(snapshot) ? snapshot : fs::path();
}

}  // namespace pergola
