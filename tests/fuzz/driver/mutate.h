#pragma once

#include <string>

namespace regraft::fuzz {

/// Changes a number in a protobuf message of any schema, or drops or repeats a field, so that it still parses. Random
/// bytes rarely get past the parser. Returns false if this is no message.
bool mutate_message(std::string& bytes, unsigned seed);

}  // namespace regraft::fuzz
