/* The projections, norm and latent write of one step of a GLM-5.3-Flash DSA layer, for a token and
 * three drafts, with random weights. It runs on the CPU. On a GPU only the device, the allocator
 * and the stream differ. */
#include <math.h>
#include <spotweld/spotweld.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { HIDDEN = 4096, Q_RANK = 1536, KV_RANK = 512, INDEX_HEADS = 32, INDEX_WIDTH = 32 * 128 };
enum { TOKENS = 4, PAGE_SIZE = 64, CACHE_SLOTS = 4 * PAGE_SIZE };

typedef uint16_t Bf16;

static Bf16 q_a_proj[Q_RANK * HIDDEN], q_a_norm[Q_RANK];
static Bf16 kv_a_proj[KV_RANK * HIDDEN], kv_a_norm[KV_RANK];
static Bf16 wq_b[INDEX_WIDTH * Q_RANK], weights_proj[INDEX_HEADS * HIDDEN];
static uint8_t cache[CACHE_SLOTS][KV_RANK];

static Bf16 x[TOKENS * HIDDEN], qr[TOKENS * Q_RANK], kv_a[TOKENS * KV_RANK];
static float index_query[TOKENS * INDEX_WIDTH], index_weights[TOKENS * INDEX_HEADS];

/* Fills the array with uniform random values within `spread` of `mean`. */
static void fill(Bf16* values, size_t bytes, float mean, float spread) {
  static uint32_t state = 1;
  for (size_t i = 0; i < bytes / sizeof *values; ++i) {
    state = state * 1664525U + 1013904223U;
    const float value = mean + spread * ((float)state * 0x1p-31F - 1);
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    values[i] = (Bf16)(bits >> 16);
  }
}

static void check(SpotweldStatus status) {
  if (status == SPOTWELD_OK) return;
  fprintf(stderr, "%s\n", spotweld_last_error());
  _Exit(EXIT_FAILURE);
}

static double e4m3_magnitude(uint8_t code) {
  const int exponent = code >> 3 & 15;
  return exponent == 0 ? ldexp(code & 7, -9) : ldexp(8 + (code & 7), exponent - 10);
}

int main(void) {
  fill(q_a_proj, sizeof q_a_proj, 0, 0.03F);
  fill(kv_a_proj, sizeof kv_a_proj, 0, 0.03F);
  fill(wq_b, sizeof wq_b, 0, 0.03F);
  fill(weights_proj, sizeof weights_proj, 0, 0.03F);
  fill(q_a_norm, sizeof q_a_norm, 1, 0);
  fill(kv_a_norm, sizeof kv_a_norm, 1, 0);
  fill(x, sizeof x, 0, 2);

  const SpotweldDevice device = {SPOTWELD_DEVICE_CPU, 0};
  SpotweldStream stream = NULL;
  SpotweldDsaKernels kernels;
  check(spotweld_dsa_kernels_resolve(device, &kernels, sizeof kernels));

  const float eps = 1e-5F;
  const float kv_scale = 0.25F;
  /* The end of page 2 and the start of page 0. The last token is padding. */
  const int64_t slots[TOKENS] = {2 * PAGE_SIZE + 62, 2 * PAGE_SIZE + 63, 0, -1};

  check(spotweld_dsa_dense_mm_bf16(&kernels, x, q_a_proj, qr, TOKENS, Q_RANK, HIDDEN, stream));
  check(kernels.rms_norm(device, qr, q_a_norm, qr, TOKENS, Q_RANK, eps, stream));
  check(spotweld_dsa_dense_mm_bf16(&kernels, x, kv_a_proj, kv_a, TOKENS, KV_RANK, HIDDEN, stream));
  check(kernels.latent_write(device, kv_a, kv_a_norm, cache, slots, TOKENS, CACHE_SLOTS, KV_RANK,
                             eps, 1 / kv_scale, stream));
  check(spotweld_dsa_dense_mm_bf16_f32out(&kernels, qr, wq_b, index_query, TOKENS, INDEX_WIDTH,
                                          Q_RANK, stream));
  check(spotweld_dsa_dense_mm_bf16_f32out(&kernels, x, weights_proj, index_weights, TOKENS,
                                          INDEX_HEADS, HIDDEN, stream));

  /* Three slots were written, each with a latent whose root mean square is 1. */
  for (int slot = 0; slot < CACHE_SLOTS; ++slot) {
    double squares = 0;
    for (int i = 0; i < KV_RANK; ++i) squares += pow(e4m3_magnitude(cache[slot][i]) * kv_scale, 2);
    if (squares > 0) printf("slot %d: rms %.2f\n", slot, sqrt(squares / KV_RANK));
  }
  return EXIT_SUCCESS;
}
