// The version check for kernels that a user compiles from the library's private headers.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "spotweld/info.hpp"

namespace spotweld {

/// Throws unless the loaded library has exactly the `version` of the headers. The soname alone
/// would allow any later release, whose private structs may have another layout.
inline void require_library_version(std::string_view op, std::string_view version) {
  const std::string_view loaded = build_info().version;
  if (loaded == version) return;
  throw std::runtime_error(std::string(op) + ": libspotweld must be " + std::string(version) +
                           ", as the headers were, got " + std::string(loaded) +
                           ". Compile the program again.");
}

}  // namespace spotweld
