/* The end of a language model's step: a norm straight into FP8, the FP8 matmul with the output
 * embeddings, and sampling. It runs on the CPU. On a GPU only the device, the allocator and the
 * stream differ. */
#include <spotweld/spotweld.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ROWS = 3, HIDDEN = 256, VOCABULARY = 384 };

static float embeddings[VOCABULARY][HIDDEN], hidden[ROWS][HIDDEN], gains[HIDDEN];
static float scores[ROWS][VOCABULARY];
static int64_t tokens[ROWS];

static void check(SpotweldStatus status) {
  if (status == SPOTWELD_OK) return;
  fprintf(stderr, "%s\n", spotweld_last_error());
  _Exit(EXIT_FAILURE);
}

static SpotweldTensor view(void* data, SpotweldDType dtype, SpotweldShape shape) {
  return (SpotweldTensor){
      .data = data, .dtype = dtype, .device = {SPOTWELD_DEVICE_CPU, 0}, .shape = shape};
}

static SpotweldTensor allocate(SpotweldDType dtype, SpotweldShape shape) {
  size_t bytes = 0;
  check(spotweld_tensor_bytes(&shape, dtype, &bytes));
  return view(malloc(bytes), dtype, shape); /* If that fails, the operator refuses the null. */
}

static SpotweldQuantized allocate_quantized(SpotweldShape shape, SpotweldScheme scheme) {
  SpotweldShape data, scale;
  check(spotweld_data_shape(&shape, &scheme, &data));
  check(spotweld_scale_shape(&shape, &scheme, &scale));
  return (SpotweldQuantized){.data = allocate(scheme.dtype, data),
                             .scale = allocate(scheme.scale_dtype, scale),
                             .scheme = scheme};
}

static void free_quantized(const SpotweldQuantized* q) {
  free(q->data.data);
  free(q->scale.data);
}

int main(void) {
  uint32_t state = 1;
  for (int i = 0; i < VOCABULARY * HIDDEN; ++i) {
    state = state * 1664525U + 1013904223U;
    embeddings[i / HIDDEN][i % HIDDEN] = (float)state * 0x1p-31F - 1;
  }
  for (int i = 0; i < HIDDEN; ++i) gains[i] = 1;
  /* Each row is one token's embedding, which makes that token by far the likeliest. */
  const int likeliest[ROWS] = {7, 300, 42};
  for (int row = 0; row < ROWS; ++row)
    memcpy(hidden[row], embeddings[likeliest[row]], sizeof hidden[row]);

  const SpotweldTensor head =
      view(embeddings, SPOTWELD_FLOAT32, (SpotweldShape){2, {VOCABULARY, HIDDEN}});
  const SpotweldTensor x = view(hidden, SPOTWELD_FLOAT32, (SpotweldShape){2, {ROWS, HIDDEN}});
  const SpotweldTensor weight = view(gains, SPOTWELD_FLOAT32, (SpotweldShape){1, {HIDDEN}});
  const SpotweldTensor logits =
      view(scores, SPOTWELD_FLOAT32, (SpotweldShape){2, {ROWS, VOCABULARY}});
  const SpotweldTensor ids = view(tokens, SPOTWELD_INT64, (SpotweldShape){1, {ROWS}});
  const SpotweldQuantized a = allocate_quantized(x.shape, (SpotweldScheme)SPOTWELD_FP8_GROUP);
  const SpotweldQuantized b = allocate_quantized(head.shape, (SpotweldScheme)SPOTWELD_FP8_BLOCK);
  SpotweldStream stream = NULL;

  check(spotweld_quantize(&head, &(SpotweldOutput){.quantized = &b}, stream));
  check(spotweld_rmsnorm(&x, &weight, 1e-6F, 0, &(SpotweldOutput){.quantized = &a}, stream));
  check(spotweld_scaled_mm(&a, &b, NULL, &logits, stream));
  const SpotweldSamplingOptions options = {.temperature = SPOTWELD_NUMBER(0.8),
                                           .top_p = SPOTWELD_NUMBER(0.95)};
  check(spotweld_sample(&logits, &options, &(SpotweldRandomKey){.seed = SPOTWELD_NUMBER(1)}, &ids,
                        stream));

  for (int row = 0; row < ROWS; ++row) printf("row %d: token %d\n", row, (int)tokens[row]);
  free_quantized(&a);
  free_quantized(&b);
  return EXIT_SUCCESS;
}
