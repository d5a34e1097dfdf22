// Runs launches on a GPU.
#pragma once

#include "ops/backend.h"

namespace singe {

Backend& cuda_backend();

}  // namespace singe
