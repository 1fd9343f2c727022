// Reads the environment variables that select a back end.
#pragma once

#include <cstddef>
#include <cstdlib>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/check.hpp"

namespace spotweld {

/// Returns the index in `choices` of an environment variable's value, or nothing if the variable is
/// unset or empty. Throws for any other value.
inline std::optional<std::size_t> environment_choice(const char* variable,
                                                     std::span<const std::string_view> choices) {
  const char* value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): never set here.
  if (value == nullptr || *value == '\0') return std::nullopt;
  std::string expected = "one of";
  for (std::size_t index = 0; index < choices.size(); ++index) {
    if (choices[index] == value) return index;
    expected.append(index == 0 ? " " : ", ").append(choices[index]);
  }
  Check("spotweld").fail(variable, expected, value);
}

}  // namespace spotweld
