/* Calls a model that takes one float32 tensor, and prints where its result is largest. */
#include <stdio.h>
#include <stdlib.h>
#include <vkdelegate.h>

static void check(vkd_status status) {
  if (status == VKD_OK) return;
  fprintf(stderr, "error: %s\n", vkd_last_error());
  exit(1);
}

int main(int count, char** words) {
  vkd_model* model = NULL;
  check(vkd_open(count > 1 ? words[1] : "model.pte", NULL, 0, NULL, &model));
  const vkd_method* forward = vkd_find_method(model, "forward");
  if (!forward || forward->input_count != 1 || forward->output_count == 0 ||
      forward->outputs[0].dtype != VKD_FLOAT32) {
    fprintf(stderr, "error: this example is for a model from one tensor to float32 scores.\n");
    return 1;
  }

  vkd_tensor input = {.dtype = VKD_FLOAT32, .rank = forward->inputs[0].rank};
  size_t elements = 1;
  for (size_t axis = 0; axis < input.rank; ++axis) {
    input.shape[axis] = forward->inputs[0].most[axis];
    elements *= (size_t)input.shape[axis];
  }
  float* pixels = calloc(elements, sizeof *pixels); /* your data goes here */
  input.data = pixels;
  input.bytes = elements * sizeof *pixels;

  vkd_results* results = NULL;
  check(vkd_run(model, "forward", &input, 1, &results));
  const vkd_tensor* output = vkd_result(results, 0);
  const float* scores = output->data;
  size_t best = 0;
  for (size_t at = 0; at < output->bytes / sizeof *scores; ++at) {
    if (scores[at] > scores[best]) best = at;
  }
  printf("class %zu, on %s\n", best, vkd_info(model)->device);

  vkd_free_results(results);
  free(pixels);
  vkd_close(model);
  return 0;
}
