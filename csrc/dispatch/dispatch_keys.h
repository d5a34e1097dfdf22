// What each dispatch key does with a call, the same for every op.
#pragma once

#include "dispatch/definition.h"

namespace singe {

void implement_dispatch_keys(torch::Library& library, const std::string& name,
                             Definition definition);

// Implements an op that has the same parameters, and returns what `definition.lower` gives.
void implement_lowering(torch::Library& library, const std::string& name, Definition definition);

}  // namespace singe
