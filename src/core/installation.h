#pragma once

#include <filesystem>
#include <system_error>

namespace pergola {

// The folder above the program's: an installation's prefix, or a build's folder.
inline std::filesystem::path program_prefix() {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path().parent_path();
}

// A build has none.
inline std::filesystem::path installed_data_folder() { return program_prefix() / "share/pergola"; }

}  // namespace pergola
