// NVRTC, with the headers of kernels/ built in.
#pragma once

#include <string>

namespace singe {

// Everything besides the source that decides what `compile` returns.
std::string compiler_identity(int architecture);

// A cubin, or PTX for the driver to finish if the GPU is newer than NVRTC.
std::string compile(const std::string& source, int architecture);

}  // namespace singe
