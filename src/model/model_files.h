#pragma once

#include <memory>
#include <string>

#include "formats/checkpoint.h"
#include "formats/tower.h"

namespace pergola {

struct ModelFiles {
  std::shared_ptr<const Checkpoint> trunk;
  std::shared_ptr<const Checkpoint> draft;    // Holds the MTP head: the trunk's own file, another one, or null.
  std::shared_ptr<const TowerWeights> tower;  // Null without vision.
  int picture_tokens = 0;                     // The most in one picture.
};

// `draft_location` (-md) may be empty. If not, it must hold an MTP head of the trunk's shape.
ModelFiles open_model_files(const std::string& location, const std::string& draft_location = "");

}  // namespace pergola
