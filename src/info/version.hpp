#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "spotweld/info.hpp"

namespace spotweld {

/// For code that a user compiles from the library's private headers. The soname lets it load any
/// later release, whose private structs may differ.
inline void require_library_version(std::string_view op, std::string_view version) {
  const std::string_view loaded = build_info().version;
  if (loaded == version) return;
  throw std::runtime_error(std::string(op) + ": libspotweld must be " + std::string(version) +
                           ", as the headers were, got " + std::string(loaded) +
                           ". Compile the program again.");
}

}  // namespace spotweld
