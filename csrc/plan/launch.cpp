#include "plan/launch.h"

#include <bit>
#include <limits>

#include "program/device_code.h"

namespace singe {

void Launch::put_bound(int slot, uint64_t addend) {
  put(addend);
  relocations.push_back({int(parameters.size() - sizeof addend), slot});
}

void Launch::put_index(int64_t value, bool narrow) {
  wide_index && !narrow ? put(uint64_t(value)) : put(uint32_t(value));
}

// For numerators below 2^(bits - 1), with 2^shift the power of two at or above the divisor,
// multiplying by 2^(bits - 1 + shift) / divisor, rounded up, gives the exact quotient.
void Launch::put_divider(int64_t divisor, bool narrow) {
  divisor = std::max<int64_t>(divisor, 1);
  const int shift = std::bit_width(uint64_t(divisor - 1));
  put_index(divisor, narrow);
  if (wide_index && !narrow) {
    put(uint64_t(((static_cast<unsigned __int128>(1) << (63 + shift)) - 1) / divisor + 1));
  } else {
    put(uint32_t(((uint64_t(1) << (31 + shift)) - 1) / divisor + 1));
  }
  put_index(shift, narrow);
}

void Launch::put_offsets(const Dims& sizes, const Dims& strides, bool narrow) {
  int64_t period = 1, walked = 0;
  for (int dim = 0; dim < sizes.size(); ++dim) {
    put_divider(period, narrow);
    put_index(strides[dim] - walked, narrow);
    period *= sizes[dim];
    walked = sizes[dim] * strides[dim];
  }
}

void add_launch(Launch launch, std::vector<Launch>& launches) {
  if (launch.parameters.size() > kMaxParameterBytes) {
    throw Refusal("the operands have too many dims in all for one kernel: they take " +
                  std::to_string(launch.parameters.size()) + " bytes to describe, of at most " +
                  std::to_string(kMaxParameterBytes));
  }
  if (launch.blocks > std::numeric_limits<int32_t>::max()) {
    throw Refusal("the operands are too large for one kernel");
  }
  launches.push_back(std::move(launch));
}

std::string kernel_name(const Launch& launch) { return "singe_" + std::string(launch.family); }

std::string kernel_source(const Launch& launch) {
  using std::to_string;
  std::string source = "#define SINGE_INDEX ";
  source += launch.wide_index ? "u64" : "u32";
  source += "\n#define SINGE_THREADS " + to_string(launch.compiled_threads());
  source += "\n#define SINGE_CLUSTER_BLOCKS " + to_string(launch.cluster_blocks);
  source += "\n#define SINGE_E4M3_SATURATES " + to_string(SINGE_E4M3_SATURATES);
  source += "\n#include \"float8.cuh\"\n#include \"estimates.cuh\"\n";
  source += "#include \"" + std::string(launch.family) + ".cuh\"\n\nnamespace singe {\n\n";
  for (const auto& [name, program, by_rows] : launch.parts)
    source += device_code(*program, name, by_rows) + "\n";
  source += "using Kernel = " + launch.variant + ";\n";
  source += "static_assert(sizeof(Kernel) == " + to_string(launch.parameters.size()) + ");\n";
  source += "\n}  // namespace singe\n\nSINGE_KERNEL(" + kernel_name(launch) + ", singe::Kernel, " +
            to_string(launch.resident_blocks) + ")\n";
  return source;
}

}  // namespace singe
