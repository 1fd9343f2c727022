#include "attention/attention_cuda.hpp"
namespace spotweld::fmha {
Workspace plan_workspace(const Params&, AttentionPrecision, Scratch&) { return {}; }
}  // namespace spotweld::fmha
