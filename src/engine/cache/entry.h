#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/mapped_memory.h"
#include "core/numeric.h"

namespace pergola {

// A node of the prefix cache's tree: one page of keys and values, or a snapshot of the recurrent state. A page follows
// its parent, which is full; a snapshot is a leaf under the page that holds its last token. Siblings may begin alike.
struct CacheEntry {
  enum class Kind : uint8_t { page, snapshot };

  Kind kind = Kind::page;
  uint64_t id = 0;
  CacheEntry* parent = nullptr;
  std::vector<CacheEntry*> children;
  int start = 0;              // A page's first token, or the count of tokens in a snapshot.
  std::vector<Token> tokens;  // A page's, as far as they are final.
  uint64_t owner = 0;         // If not 0, the one request that may use it.

  // Its bytes are in at least one of these places.
  int device_index = -1;
  MappedMemory host;
  bool on_disk = false;

  int users = 0;  // Running requests. It is never evicted while it has any.
  uint64_t last_used = 0;
  bool erased = false;

  // Set by CacheTree::rank.
  double value = 0;
  int covered = 0;
  bool useful = false;

  bool is_page() const { return kind == Kind::page; }
  int end() const { return start + static_cast<int>(tokens.size()); }
};

}  // namespace pergola
