// Multi-head latent attention (MLA). Keys and values, and in most models queries too, come from a narrow
// normalised latent. RoPE turns only the last channels of each query and key, and all the heads share those
// of the key.
#pragma once

#include "src/model/layers/branch.h"

namespace upcast {

struct LatentAttentionSpec {
  std::string module;
  int64_t heads = 0;
  int64_t query_latent = 0;  // 0: q_proj makes the queries directly
  int64_t key_latent = 0;
  int64_t plain_dim = 0;  // the channels of a query or a key that are not turned
  int64_t rope_dim = 0;
  int64_t value_dim = 0;
  size_t rope = 0;           // into ModelSpec::ropes
  bool interleaved = false;  // RoPE pairs channel 2i with 2i + 1
  float scale = 1;
  bool bias = false;  // where the latents are made, and on the output
};

std::unique_ptr<Branch> make_branch(Builder& builder, const LatentAttentionSpec& spec);

}  // namespace upcast
