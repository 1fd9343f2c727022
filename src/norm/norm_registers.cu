// Decides which calls the kernel in norm_registers.cuh can take, and instantiates it for plain
// outputs. Each kind of store is instantiated in a file of its own, because each takes about a
// minute to compile.
#include <bit>

#include "norm/norm_registers.cuh"

namespace spotweld {

using namespace gpu;

bool fits_register_norm(const NormParams& p, const RowTeam& team) {
  const DType dtype = p.x.first.dtype;
  const NormVariant variant = variant_of(p);
  bool fits = team.packs <= max_packs(variant, dtype) &&
              std::has_single_bit<std::uint64_t>(team.packs) &&
              team.threads <= max_threads(variant) && takes_aligned_packs(p.grid, dtype) &&
              takes_aligned_packs(p.residual_out) && takes_aligned_packs(p.out, dtype) &&
              (p.out.encoding != Encoding::kFp8 || fits_fp8_store(p.out, dtype, team.threads));
  p.for_each_matrix([&](const Rows& rows) { fits = fits && takes_aligned_packs(rows); });
  p.for_each_vector([&](const Row& vector) { fits = fits && vector.aligned_to(kPackBytes); });
  return fits;
}

void register_norm(const NormParams& p, const RowTeam& team, const Queue& queue) {
  if (p.out.encoding == Encoding::kFp8) return register_norm_to_fp8(p, team, queue);
  if (p.out.encoding != Encoding::kPlain) return register_norm_to_block_scaled(p, team, queue);
  launch_register_norm<StoreKind::kPlain>(p, team, queue);
}

}  // namespace spotweld
