#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "formats/http.h"
#include "formats/hub.h"

// The hub's protocol and cache layout, with no knowledge of models.
namespace pergola {

// The hub says that something does not exist, or is not for this user.
class HubRefusal : public Error {
 public:
  using Error::Error;
};

struct HubFile {
  std::string path;
  uint64_t size = 0;
  std::string hash;  // SHA-256 of the contents or, for small files, Git's SHA-1.
};

struct HubRevision {
  std::string commit;
  std::vector<HubFile> files;
};

// The SHA-256 or Git hash of a file that arrives in pieces.
class FileHasher {
 public:
  FileHasher(bool git_hash, uint64_t size);
  void add(std::string_view piece);
  std::string finish();

 private:
  std::shared_ptr<void> context_;
};

class HubRepository {
 public:
  // `name` is owner/repo.
  HubRepository(std::string name, const HubOptions& options);

  HubRevision list(const std::string& branch) const;
  std::vector<std::string> branches() const;

  // Fetches the files that the cache lacks, then links them all into the snapshot's folder, which it returns.
  std::filesystem::path download(const std::string& branch, const HubRevision& revision) const;

  // The folder that the branch had when last pulled; empty if it never was.
  std::filesystem::path cached_snapshot(const std::string& branch) const;

 private:
  std::string fetch_text(const std::string& url, std::string* next_page = nullptr) const;
  void fetch_blob(const std::string& commit, const HubFile& file, const PullProgress& before) const;
  void check_status(int status, const std::string& what) const;
  void notify(const std::string& sentence) const;

  std::string name_;
  const HubOptions& options_;
  std::filesystem::path folder_;
};

// Whether text from the hub or the user may become part of a path: it is relative and stays inside.
bool is_safe_path(std::string_view path);

}  // namespace pergola
