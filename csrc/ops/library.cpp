// Registers every op. Each of these functions is in the file of its name.
#include "dispatch/definition.h"

namespace singe {

void define_concat(Registry&);
void define_copies(Registry&);
void define_pad(Registry&);
void define_elementwise(Registry&);
void define_reductions(Registry&);
void define_fused(Registry&);
void define_gather_backward(Registry&);
void define_norms(Registry&);
void define_cross_entropy(Registry&);
void define_linear_cross_entropy(Registry&);
void define_rope(Registry&);
void define_kv_append(Registry&);
void define_sample(Registry&);
void define_decode_attention(Registry&);
void define_matvec(Registry&);
void define_rope_append(Registry&);

TORCH_LIBRARY(singe, library) {
  Registry registry(library);
  define_concat(registry);
  define_copies(registry);
  define_pad(registry);
  define_elementwise(registry);
  define_reductions(registry);
  define_fused(registry);
  define_gather_backward(registry);
  define_norms(registry);
  define_cross_entropy(registry);
  define_linear_cross_entropy(registry);
  define_rope(registry);
  define_kv_append(registry);
  define_sample(registry);
  define_decode_attention(registry);
}

// Only a patched model's decoding step calls these. No exported graph holds them, so they may
// change.
TORCH_LIBRARY_FRAGMENT(_singe, library) {
  Registry registry(library);
  define_matvec(registry);
  define_rope_append(registry);
}

}  // namespace singe
