// The export macro of the C++ API.
#pragma once

/// Marks a symbol that the shared library exports. All other symbols are hidden.
#define SPOTWELD_API __attribute__((visibility("default")))
