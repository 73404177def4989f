// Runs prepare.cpp without MLX, so that it can be tested as built for another processor.
// Standard input holds one operand, its norm's weight, and the cosines and sines. The output is the result.

#include <stdio.h>
#include <stdlib.h>

#include "prepare.cpp"

// Each array has its own allocation of the exact size, so that AddressSanitizer sees any overrun.
template <typename Element>
static Element* next(size_t count) {
  auto* values = static_cast<Element*>(malloc(count * sizeof(Element)));
  if (fread(values, sizeof(Element), count, stdin) != count) exit(1);
  return values;
}

int main() {
  constexpr size_t SIZE = TOKENS * HEADS * WIDTH;
  static Operand x = {.tokens = TOKENS, .heads = HEADS, .token_stride = HEADS * WIDTH, .head_stride = WIDTH};
  x.channel_stride = 1, x.eps = 1e-5f;
  x.in = next<T>(SIZE), x.weight = next<T>(WIDTH);
  x.cos = next<float>(TOKENS * PAIRS), x.sin = next<float>(TOKENS * PAIRS);
  x.out = malloc(SIZE * sizeof(T));
  prepare_operand(&x);
  return fwrite(x.out, sizeof(T), SIZE, stdout) != SIZE;
}
