#pragma once

#include <memory>
#include <vector>

#include "engine/request.h"
#include "text/constraint.h"

namespace pergola::server {

std::shared_ptr<TokenConstraint> follow_grammar(std::shared_ptr<const Grammar> grammar, const ReplyFormat& format);

// Bans the stop tokens until the output has `count` tokens.
std::shared_ptr<TokenConstraint> write_at_least(int count, std::vector<Token> stop_tokens);

}  // namespace pergola::server
