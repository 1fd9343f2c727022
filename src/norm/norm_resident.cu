// Which calls resident_kernel.cuh takes. It is built for each family of stores in a file of its
// own, as that takes a minute.
#include <bit>

#include "norm/resident_kernel.cuh"

namespace spotweld {

using namespace gpu;

bool fits_resident_norm(const NormParams& p, const RowTeam& team) {
  const DType dtype = p.x.first.dtype;
  const Form form = form_of(p);
  bool fits = team.packs <= max_packs(form, dtype) &&
              std::has_single_bit<std::uint64_t>(team.packs) && team.threads <= max_threads(form) &&
              takes_whole_packs(p.grid, dtype) && takes_whole_packs(p.residual_out) &&
              takes_whole_packs(p.out, dtype) &&
              (p.out.encoding != Encoding::kFp8 || fits_fp8_store(p.out, dtype, team.threads));
  p.for_each_matrix([&](const Rows& rows) {
    fits = fits && takes_whole_packs(rows) && (!rows || rows.first.dtype == dtype);
  });
  p.for_each_vector([&](const Row& vector) { fits = fits && vector.aligned_to(kPackBytes); });
  return fits;
}

void resident_norm(const NormParams& p, const RowTeam& team, const Queue& queue) {
  if (p.out.encoding == Encoding::kFp8) return resident_norm_to_fp8(p, team, queue);
  if (p.out.encoding != Encoding::kPlain) return resident_norm_to_block_scaled(p, team, queue);
  launch_resident_norm<StoreFamily::kPlain>(p, team, queue);
}

}  // namespace spotweld
