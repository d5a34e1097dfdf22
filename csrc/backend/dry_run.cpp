// The private ops that divert launches: into a list for `singe_ops.plan`, or to ATen for Inductor.
#include "backend/backend.h"
#include "runtime/kernel_cache.h"
#include "tensor/errors.h"

namespace singe {
namespace {

struct Recorder final : Backend {
  Target gpu;
  std::vector<Launch> launches;

  Target target(c10::Device) const override { return gpu; }
  void run(Step& step, const Request&) override { launches.push_back(step.launch); }
};

thread_local Recorder recorder;

bool only_moves_bits(const Program& program) {
  return program.reductions.empty() && std::ranges::all_of(program.nodes, [&](const Node& node) {
           const bool of_number =
               node.op == Op::cast && program.nodes[node.args[0]].op == Op::input &&
               program.inputs[program.nodes[node.args[0]].payload].kind == Kind::number;
           return of_number || node.op == Op::input || node.op == Op::where ||
                  !is_in(node.dtype, kDifferentiable);
         });
}

IValue describe(const Launch& launch) {
  const Program& program = *launch.program;
  const bool sums = launch.accumulates;
  const DType accumulator = computed(launch.parts[0].program->outputs[0].dtype);
  c10::impl::GenericDict fields(c10::StringType::get(), c10::AnyType::get());
  for (const auto& [name, value] : std::initializer_list<std::pair<const char*, IValue>>{
           {"family", std::string(launch.family)},
           {"variant", launch.variant},
           {"source", kernel_source(launch)},
           {"program", program.text},
           {"blocks", launch.blocks},
           {"threads", launch.threads},
           {"shared_bytes", launch.shared_bytes},
           {"width", launch.width},
           {"pack_bytes", launch.pack_bytes},
           {"index_bits", launch.wide_index ? 64 : 32},
           {"accumulator", std::string(sums ? traits(accumulator).name : "")},
           {"workspace_bytes", launch.workspace_bytes},
           {"bit_exact", sums ? is_in(accumulator, kIntegral) : only_moves_bits(program)},
       }) {
    fields.insert(name, value);
  }
  return fields;
}

void begin_plan(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  const Arguments numbers = torch::jit::last(*stack, 4);
  TORCH_CHECK_VALUE(numbers[1].toInt() > 0 && numbers[3].toInt() > 0,
                    "a GPU has at least one multiprocessor and one thread");
  recorder.gpu = {int(numbers[0].toInt()), int(numbers[1].toInt()), numbers[2].toInt(),
                  int(numbers[3].toInt())};
  recorder.launches.clear();
  set_meta_backend(&recorder);
  torch::jit::drop(*stack, 4);
}

void end_plan(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  set_meta_backend(nullptr);
  const bool compiles = torch::jit::pop(*stack).toBool();
  c10::impl::GenericList launches(c10::AnyType::get());
  std::set<std::string> sources;
  for (const Launch& launch : std::exchange(recorder.launches, {})) {
    if (compiles) sources.insert(kernel_source(launch));
    launches.push_back(describe(launch));
  }
  compile_ahead(sources, recorder.gpu.architecture);
  stack->emplace_back(std::move(launches));
}

void trace_decompositions(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  set_traced(torch::jit::pop(*stack).toBool());
}

template <auto kFunction>
void define_private(torch::Library& library, const char* schema) {
  library.def(schema, torch::CppFunction::makeFromBoxedFunction<kFunction>());
}

}  // namespace

TORCH_LIBRARY(_singe, library) {
  define_private<begin_plan>(library,
                             "begin_plan(int architecture, int multiprocessors, int l2_bytes, "
                             "int threads_per_multiprocessor) -> ()");
  define_private<end_plan>(library, "end_plan(bool compile) -> Dict(str, Any)[]");
  define_private<trace_decompositions>(library, "trace_decompositions(bool traced) -> ()");
}

}  // namespace singe
