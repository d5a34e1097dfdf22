#pragma once

#include "pack.cuh"

namespace singe {

// A tensor of an attention layer. Its strides go by channels, tokens, heads and batch.
template <class T>
struct Heads {
  T* data;
  Index strides[4];

  SINGE_FN T* at(Index channel, Index token, Index head, Index batch) const {
    return data + Index(channel * strides[0] + token * strides[1] + head * strides[2] +
                        batch * strides[3]);
  }
};

}  // namespace singe
