// What is C's own: statuses, the last error, and the layout of the table.
#include <cstddef>
#include <new>
#include <thread>

#include "dsa/kernel_table_checks.hpp"
#include "support/capi_support.hpp"

namespace spotweld::testing {
namespace {

// Programs that were compiled against an earlier release rely on these.
constexpr std::size_t kPointer = sizeof(void*);
static_assert(sizeof(SpotweldDevice) == 8 && offsetof(SpotweldDevice, index) == 4);
static_assert(offsetof(SpotweldDsaKernels, device) == kPointer);
static_assert(offsetof(SpotweldDsaKernels, gemm) == 8 + kPointer);
static_assert(offsetof(SpotweldDsaKernels, gemm_f32) == 8 + 2 * kPointer);
static_assert(offsetof(SpotweldDsaKernels, gemv) == 8 + 3 * kPointer);
static_assert(offsetof(SpotweldDsaKernels, gemv_f32) == 8 + 4 * kPointer);
static_assert(offsetof(SpotweldDsaKernels, gemv_batchm) == 8 + 5 * kPointer);
static_assert(offsetof(SpotweldDsaKernels, rms_norm) == 8 + 6 * kPointer);
static_assert(offsetof(SpotweldDsaKernels, latent_write) == 8 + 7 * kPointer);
static_assert(SPOTWELD_OK == 0 && SPOTWELD_ERROR_INVALID_ARGUMENT == 1 &&
              SPOTWELD_ERROR_DEVICE == 2 && SPOTWELD_ERROR_INTERNAL == 3);
static_assert(SPOTWELD_DEVICE_CPU == 0 && SPOTWELD_DEVICE_CUDA == 1);

constexpr SpotweldDevice kCpuInC{SPOTWELD_DEVICE_CPU, 0};

TEST(CApi, ResolveRefusesBadTablesAndDevicesAndWritesNothing) {
  SpotweldDsaKernels table{};
  expect_refused(spotweld_dsa_kernels_resolve(kCpuInC, nullptr, sizeof table),
                 "resolve: kernels must be a table, got null");
  expect_refused(spotweld_dsa_kernels_resolve(kCpuInC, &table, 8),
                 "resolve: kernels size must be at least 72, got 8");
  expect_refused(spotweld_dsa_kernels_resolve({7, 0}, &table, sizeof table),
                 "resolve: device kind must be SPOTWELD_DEVICE_CPU or SPOTWELD_DEVICE_CUDA, got 7");
  EXPECT_EQ(spotweld_dsa_kernels_resolve({SPOTWELD_DEVICE_CUDA, 999}, &table, sizeof table),
            SPOTWELD_ERROR_DEVICE);
  EXPECT_EQ(table.size, 0);
  EXPECT_EQ(table.gemm, nullptr);
}

TEST(CApi, MembersFromALaterHeaderBecomeNull) {
  struct {
    SpotweldDsaKernels known;
    const void* later = "set";
  } table;
  ASSERT_EQ(spotweld_dsa_kernels_resolve(kCpuInC, &table.known, sizeof table), SPOTWELD_OK);
  EXPECT_EQ(table.known.size, sizeof table.known);
  EXPECT_NE(table.known.latent_write, nullptr);
  EXPECT_EQ(table.later, nullptr);
}

TEST(CApi, FailuresBecomeStatuses) {
  SpotweldDsaKernels table{};
  const auto dense_mm = [&](Size m) {
    return spotweld_dsa_dense_mm_bf16(&table, nullptr, nullptr, nullptr, m, 8, 8, nullptr);
  };
  expect_refused(dense_mm(1), "dense_mm_bf16: kernels size must be at least 72, got 0");
  ASSERT_EQ(spotweld_dsa_kernels_resolve(kCpuInC, &table, sizeof table), SPOTWELD_OK);
  expect_refused(dense_mm(1), "gemv: x data must be allocated, got null");
  expect_refused(table.gemv_batchm(kCpuInC, nullptr, nullptr, nullptr, 17, 8, 8, 8, nullptr),
                 "gemv_batchm: M must be at most 16, got 17");
  table.gemm = nullptr;
  expect_refused(dense_mm(17), "dense_mm_bf16: the tile kernel must be resolved, got null");
  table.gemv = [](auto...) -> SpotweldStatus { throw std::bad_alloc(); };
  EXPECT_EQ(dense_mm(1), SPOTWELD_ERROR_INTERNAL);
  EXPECT_STREQ(spotweld_last_error(), std::bad_alloc().what());
}

TEST(CApi, EachThreadHasItsOwnLastErrorWhichSuccessLeavesAlone) {
  EXPECT_NE(spotweld_dsa_kernels_resolve(kCpuInC, nullptr, 0), SPOTWELD_OK);
  std::thread([] {
    EXPECT_STREQ(spotweld_last_error(), "");
    expect_refused(spotweld_dsa_rms_norm(kCpuInC, nullptr, nullptr, nullptr, 0, 0, -1, nullptr),
                   "rms_norm: eps must be finite and not negative, got -1");
  }).join();
  EXPECT_EQ(spotweld_dsa_gemm(kCpuInC, nullptr, nullptr, nullptr, 0, 0, 0, nullptr), SPOTWELD_OK);
  EXPECT_STREQ(spotweld_last_error(), "resolve: kernels must be a table, got null");
}

}  // namespace
}  // namespace spotweld::testing
