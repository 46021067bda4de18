#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "convert/output.h"

namespace pergola::convert {

// What in the source's JSON files would trip ExLlamaV3, and is mended in the output: a sentence for each.
std::vector<std::string> list_mends(const Source& source);

// Writes all the files but the weights. `shards` maps each weights file's name to its tensors.
void write_metadata(const Source& source, const OutputDescription& description,
                    const std::map<std::string, std::vector<Safetensor>>& shards, const std::filesystem::path& folder);

}  // namespace pergola::convert
