// Runs launches on a GPU.
#pragma once

#include "backend/backend.h"

namespace singe {

Backend& cuda_backend();

}  // namespace singe
