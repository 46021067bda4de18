#pragma once

#include "engine/sequence.h"

// Puts what lookup finds into a sequence's draft tree, down to `depth_limit`.
namespace pergola {

void add_root_echoes(Sequence& sequence, int depth_limit);

// Below a node that MTP has proposed and not read yet. So a copy goes on past the token at which MTP parted from it.
void add_echoes_below(Sequence& sequence, int node, int depth_limit);

}  // namespace pergola
