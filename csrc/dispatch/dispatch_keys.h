// What each dispatch key does with a call, the same for every op.
#pragma once

#include "dispatch/definition.h"

namespace singe {

void implement_dispatch_keys(torch::Library& library, const std::string& name,
                             Definition definition);

}  // namespace singe
