#pragma once

/// Marks a symbol that the shared library exports. Everything else is hidden.
#define SPOTWELD_API __attribute__((visibility("default")))
