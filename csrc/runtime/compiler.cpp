#include "runtime/compiler.h"

#include <algorithm>
#include <memory>

#include "runtime/shared_library.h"

namespace singe {
namespace {

struct Header {
  const char *name, *text;
};

#include "kernel_headers.inc"

using Result = int;
using ProgramHandle = struct _nvrtcProgram*;

std::vector<std::string> nvrtc_candidates() {
  if (SINGE_CUDA_MAJOR == 0)
    throw std::runtime_error("compiling kernels needs a CUDA build of torch");
  // torch's wheels load their own NVRTC at import, and the name finds that one.
  return {"libnvrtc.so." + std::to_string(SINGE_CUDA_MAJOR)};
}

struct Nvrtc {
  SharedLibrary library{"NVRTC", nvrtc_candidates()};
  SINGE_IMPORT(nvrtcVersion, Result(int*, int*));
  SINGE_IMPORT(nvrtcGetErrorString, const char*(Result));
  SINGE_IMPORT(nvrtcGetNumSupportedArchs, Result(int*));
  SINGE_IMPORT(nvrtcGetSupportedArchs, Result(int*));
  SINGE_IMPORT(nvrtcCreateProgram, Result(ProgramHandle*, const char*, const char*, int,
                                          const char* const*, const char* const*));
  SINGE_IMPORT(nvrtcDestroyProgram, Result(ProgramHandle*));
  SINGE_IMPORT(nvrtcCompileProgram, Result(ProgramHandle, int, const char* const*));
  SINGE_IMPORT(nvrtcGetProgramLogSize, Result(ProgramHandle, size_t*));
  SINGE_IMPORT(nvrtcGetProgramLog, Result(ProgramHandle, char*));
  SINGE_IMPORT(nvrtcGetCUBINSize, Result(ProgramHandle, size_t*));
  SINGE_IMPORT(nvrtcGetCUBIN, Result(ProgramHandle, char*));
  SINGE_IMPORT(nvrtcGetPTXSize, Result(ProgramHandle, size_t*));
  SINGE_IMPORT(nvrtcGetPTX, Result(ProgramHandle, char*));

  int version;  // 1300 for 13.0
  std::vector<int> architectures;

  Nvrtc() {
    int major, minor, count;
    check(nvrtcVersion(&major, &minor));
    version = major * 100 + minor;
    check(nvrtcGetNumSupportedArchs(&count));
    architectures.resize(count);
    check(nvrtcGetSupportedArchs(architectures.data()));
  }

  void check(Result result) const {
    if (result != 0) throw std::runtime_error(std::string("NVRTC: ") + nvrtcGetErrorString(result));
  }

  template <class Size, class Get>
  std::string read(ProgramHandle program, Size size_of, Get get) const {
    size_t size;
    check(size_of(program, &size));
    std::string bytes(size, '\0');
    check(get(program, bytes.data()));
    return bytes;
  }

  bool knows(int architecture) const { return std::ranges::count(architectures, architecture); }
};

const Nvrtc& nvrtc() {
  static const Nvrtc& loaded = *new Nvrtc;
  return loaded;
}

std::string target_option(int architecture) {
  if (nvrtc().knows(architecture)) return "--gpu-architecture=sm_" + std::to_string(architecture);
  int newest = 0;
  for (const int known : nvrtc().architectures) {
    if (known < architecture) newest = std::max(newest, known);
  }
  if (newest == 0) {
    throw std::runtime_error("sm_" + std::to_string(architecture) +
                             " is older than this NVRTC supports");
  }
  return "--gpu-architecture=compute_" + std::to_string(newest);
}

std::vector<std::string> options_for(int architecture) {
  // Without contraction a program gives the same bits in every kernel that runs it.
  std::vector<std::string> options = {target_option(architecture), "--std=c++17", "--fmad=false",
                                      "--device-as-default-execution-space", "--minimal"};
  // NVRTC's own cache would keep a second copy, and starts the driver to do so.
  if (nvrtc().version >= 1209) options.push_back("--no-cache");
  return options;
}

}  // namespace

std::string compiler_identity(int architecture) {
  std::string identity = "NVRTC " + std::to_string(nvrtc().version) + ", headers " + kDigest;
  for (const std::string& option : options_for(architecture)) identity.append(" ").append(option);
  return identity;
}

std::string compile(const std::string& source, int architecture) {
  const Nvrtc& api = nvrtc();
  std::vector<const char*> names, texts, options;
  for (const Header& header : kHeaders) names.push_back(header.name), texts.push_back(header.text);
  const std::vector<std::string> option_texts = options_for(architecture);
  for (const std::string& option : option_texts) options.push_back(option.c_str());

  ProgramHandle program;
  api.check(api.nvrtcCreateProgram(&program, source.c_str(), "kernel.cu", names.size(),
                                   texts.data(), names.data()));
  const std::unique_ptr<ProgramHandle, Result (*)(ProgramHandle*)> owner(&program,
                                                                         api.nvrtcDestroyProgram);
  if (const Result result = api.nvrtcCompileProgram(program, options.size(), options.data())) {
    const std::string log = api.read(program, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog);
    throw std::runtime_error(std::string("could not compile a kernel: ") +
                             api.nvrtcGetErrorString(result) + "\n" + log.c_str() + "\n" + source);
  }
  return api.knows(architecture) ? api.read(program, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)
                                 : api.read(program, api.nvrtcGetPTXSize, api.nvrtcGetPTX);
}

}  // namespace singe
