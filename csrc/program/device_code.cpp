#include "program/device_code.h"

#include <algorithm>
#include <set>
#include <sstream>
#include <utility>

#include "program/rewrites.h"

namespace singe {
namespace {

// Those of kernels/estimates.cuh.
bool has_estimate(Op op) {
  return op == Op::pow || op == Op::hypot || op == Op::logaddexp || op == Op::atan2;
}

// The nodes that are only ever rounded to a half, for which an estimate will do.
std::vector<bool> find_estimated(const Program& program) {
  std::vector<bool> estimated;
  for (const Node& node : program.nodes) {
    estimated.push_back(has_estimate(node.op) && node.dtype == DType::F32);
    if (node.op == Op::cast && (node.dtype == DType::F16 || node.dtype == DType::BF16)) continue;
    for (const NodeId argument : node.arguments()) estimated[argument] = false;
  }
  for (const ProgramOutput& output : program.outputs) estimated[output.node] = false;
  return estimated;
}

// The compiler's time grows with the square of a function's length where many values are alive, as
// in a backward pass. So a long program is written as sections that are compiled apart. What one
// leaves for another goes through local memory, to which it would have spilled anyway.
constexpr size_t kMostUndividedNodes = 1024, kSectionNodes = 512;

// How a node of a program by rows is computed, in the order in which they follow a reduction.
enum class Loop { kNone, kRows, kLanes };

class Writer {
 public:
  // A scalar program takes one element of each input. One `by_rows` takes a thread's lanes.
  Writer(const Program& program, bool by_rows)
      : program_(program), by_rows_(by_rows), estimated_(find_estimated(program)) {
    code_.imbue(std::locale::classic());
    order_nodes();
    find_carried();
  }

  std::string write(std::string_view name) {
    code_ << "struct " << name << " {\n";
    define_functions();
    by_rows_ ? begin_row_program() : begin_scalar_program();
    order_.size() > kMostUndividedNodes ? write_sections() : write_nodes(order_);
    begin(by_rows_ ? Loop::kLanes : Loop::kNone);
    for (int o = 0; const ProgramOutput& output : program_.outputs)
      code_ << "    out" << o++ << (by_rows_ ? "[k] = " : " = ") << name_of(output.node) << ";\n";
    begin(Loop::kNone);
    code_ << "  }\n};\n";
    return code_.str();
  }

 private:
  std::string_view type_of(NodeId id) const { return traits(program_.nodes[id].dtype).device_type; }

  std::string variable_of(NodeId id) const {
    return std::string(carried_[id] ? "carried.v" : "v").append(std::to_string(id));
  }

  std::string name_of(NodeId id) const {
    return variable_of(id).append(!by_rows_                     ? ""
                                  : loop_of(id) == Loop::kLanes ? "[k]"
                                                                : "[k % RowGroup::kRows]");
  }

  Loop loop_of(NodeId id) const {
    if (!by_rows_ || program_.nodes[id].reduces()) return Loop::kNone;
    return program_.extents[id] == Extent::kElement ? Loop::kLanes : Loop::kRows;
  }

  static bool has_expression(Op op) { return !traits(op).device.empty() && !traits(op).reduces(); }

  void define_functions() {
    std::set<Op> used;
    for (const Node& node : program_.nodes) {
      if (has_expression(node.op)) used.insert(node.op);
    }
    for (const Op op : used) {
      const Operation& row = traits(op);
      constexpr std::string_view kParameters[] = {"(T a)", "(T a, T b)", "(T a, T b, T c)"};
      code_ << "  template <class T>\n  static SINGE_FN "
            << (row.typing == Typing::kPredicate ? "bool " : "T ") << row.name
            << kParameters[row.arity - 1] << " { return " << row.device << "; }\n\n";
    }
  }

  void begin_scalar_program() {
    code_ << "  static SINGE_FN void run(";
    for (int i = 0; const ProgramInput& input : program_.inputs)
      code_ << traits(input.dtype).device_type << " in" << i++ << ", ";
    for (size_t o = 0; o < program_.outputs.size(); ++o)
      code_ << (o ? ", " : "") << type_of(program_.outputs[o].node) << "& out" << o;
    code_ << ") {\n";
  }

  void begin_row_program() {
    code_ << "  static constexpr u32 kReductions = " << program_.reductions.size()
          << ", kCellBytes = " << row_cell_bytes(program_) << ";\n\n"
          << "  template <class RowGroup, int kLanes>\n"
          << "  static SINGE_FN void run(const RowGroup& group";
    for (int i = 0; const ProgramInput& input : program_.inputs)
      code_ << ", const Lanes<" << traits(input.dtype).device_type << ", kLanes>& in" << i++;
    for (int o = 0; const ProgramOutput& output : program_.outputs)
      code_ << ", " << type_of(output.node) << " (&out" << o++ << ")[kLanes]";
    code_ << ") {\n";
  }

  // By the number of reductions that must come before each, one after another.
  void order_nodes() {
    std::vector<int> depths;
    for (NodeId id = 0; const Node& node : program_.nodes) {
      int& depth = depths.emplace_back();
      for (const NodeId argument : node.arguments())
        depth = std::max(depth, depths[argument] + node.reduces());
      if (!estimated_[id]) order_.push_back(id);
      ++id;
    }
    std::ranges::stable_sort(order_, {},
                             [&](NodeId id) { return std::pair(depths[id], loop_of(id)); });
  }

  void find_carried() {
    carried_.resize(program_.nodes.size());
    if (order_.size() <= kMostUndividedNodes) return;
    std::vector<size_t> sections(program_.nodes.size());
    for (size_t place = 0; const NodeId id : order_) {
      sections[id] = place++ / kSectionNodes;
      const Node& node = program_.nodes[id];
      const Node& reader = is_estimate(node) ? program_.nodes[node.args[0]] : node;
      for (const NodeId argument : reader.arguments()) {
        if (sections[argument] != sections[id]) carried_[argument] = true;
      }
    }
    for (const ProgramOutput& output : program_.outputs) carried_[output.node] = true;
  }

  bool is_estimate(const Node& node) const {
    return node.op == Op::cast && estimated_[node.args[0]];
  }

  void write_sections() {
    code_ << "    struct {\n";
    for (const NodeId id : order_) {
      if (carried_[id]) declare(id);
    }
    code_ << "    } carried;\n";
    for (size_t first = 0; first < order_.size(); first += kSectionNodes) {
      code_ << "    [&]() __attribute__((noinline)) {\n";
      write_nodes(std::span(order_).subspan(first, std::min(kSectionNodes, order_.size() - first)));
      code_ << "    }();\n";
    }
  }

  void write_nodes(std::span<const NodeId> nodes) {
    for (const NodeId id : nodes) {
      if (!carried_[id]) declare(id);
    }
    for (const NodeId id : nodes) {
      if (divides_by_row(id)) {
        begin(Loop::kNone);
        define_row_division(id);
      } else {
        begin(loop_of(id));
        program_.nodes[id].reduces() ? define_reduction(id) : define(id);
      }
    }
    begin(Loop::kNone);
  }

  bool divides_by_row(NodeId id) const {
    const Node& node = program_.nodes[id];
    return node.op == Op::div && node.dtype == DType::F32 && loop_of(id) == Loop::kLanes &&
           loop_of(node.args[1]) != Loop::kLanes;
  }

  void define_row_division(NodeId id) {
    const Node& node = program_.nodes[id];
    code_ << "    divide_by_row<RowGroup::kRows>(" << variable_of(id) << ", "
          << variable_of(node.args[0]) << ", " << variable_of(node.args[1]) << ");\n";
  }

  void begin(Loop loop) {
    if (loop == loop_) return;
    if (loop_ != Loop::kNone) code_ << "    }\n";
    if ((loop_ = loop) == Loop::kNone) return;
    code_ << "#pragma unroll\n    for (int k = 0; k < "
          << (loop == Loop::kLanes ? "kLanes" : "RowGroup::kRows") << "; ++k) {\n";
  }

  void declare(NodeId id) {
    if (program_.nodes[id].reduces()) {
      code_ << "    Lanes<" << type_of(id) << ", RowGroup::kRows> v" << id << ";\n";
    } else {
      constexpr std::string_view kSizes[] = {"", "[RowGroup::kRows]", "[kLanes]"};
      code_ << "    " << type_of(id) << " v" << id << kSizes[int(loop_of(id))] << ";\n";
    }
  }

  void define_reduction(NodeId id) {
    const Node& node = program_.nodes[id];
    const double order = node.op == Op::norm ? constant_value(program_.nodes[node.args[1]]) : 0;
    code_ << "    " << variable_of(id) << " = group.template reduce<" << reductions_++ << ", "
          << combiner_name(node.op, order) << "<"
          << traits(in_register(program_.nodes[node.args[0]].dtype)).device_type << ">, "
          << type_of(id) << ">(";
    node.op == Op::norm ? write_constant(program_.nodes[node.args[1]])
                        : void(code_ << "group.length");
    code_ << ", [&](int k) { return " << name_of(node.args[0]) << "; });\n";
  }

  // By its bits, which is exact and needs no spelling for infinity or NaN.
  void write_constant(const Node& node) {
    code_ << (node.dtype == DType::F64 ? "bit_cast<f64>" : traits(node.dtype).device_type) << "(0x"
          << std::hex << node.payload << std::dec << "ull)";
  }

  void define(NodeId id) {
    const Node& node = program_.nodes[id];
    code_ << "    " << name_of(id) << " = ";
    if (node.op == Op::input) {
      code_ << "in" << node.payload << (by_rows_ ? "[k]" : "");
    } else if (node.op == Op::constant) {
      write_constant(node);
    } else if (is_estimate(node)) {
      const Node& function = program_.nodes[node.args[0]];
      code_ << "estimate::rounded<" << type_of(id) << ", estimate::" << traits(function.op).name
            << ">";
      write_arguments(function);
    } else if (node.op == Op::cast) {
      code_ << "convert<" << type_of(id) << ">(" << name_of(node.args[0]) << ")";
    } else {
      code_ << (has_expression(node.op) ? "" : "op::") << traits(node.op).name;
      write_arguments(node);
    }
    code_ << ";\n";
  }

  void write_arguments(const Node& node) {
    const char* separator = "(";
    for (const NodeId argument : node.arguments()) {
      code_ << std::exchange(separator, ", ") << name_of(argument);
    }
    code_ << ")";
  }

  const Program& program_;
  const bool by_rows_;
  const std::vector<bool> estimated_;
  std::vector<NodeId> order_;
  std::vector<bool> carried_;  // from one section to another
  Loop loop_ = Loop::kNone;    // that is open
  int reductions_ = 0;
  std::ostringstream code_;
};

}  // namespace

std::string device_code(const Program& program, std::string_view name, bool by_rows) {
  return Writer(program, by_rows).write(name);
}

std::string_view combiner_name(Op op, double order) {
  if (op != Op::norm) return traits(op).device;
  return order == 2 ? "Norm2" : order == 3 ? "Norm3" : order > 0 ? "PositiveNorm" : "NegativeNorm";
}

int state_bytes(Op op, DType dtype, bool wide_index) {
  const int value = size_of(in_register(dtype));
  if (traits(op).typing == Typing::kArgReduction) return 2 * std::max(value, wide_index ? 8 : 4);
  return op == Op::norm || op == Op::logsumexp ? 2 * value : value;
}

int row_cell_bytes(const Program& program) {
  int bytes = 8;
  for (const ProgramReduction& reduction : program.reductions) {
    const Node& node = program.node_of(reduction);
    bytes = std::max(bytes, state_bytes(node.op, program.nodes[node.args[0]].dtype, true));
  }
  return bytes;
}

bool combines_in_rows(const Program& program, const Node& reduction) {
  return is_in(reduction.dtype, kReal) &&
         (reduction.op != Op::norm || program.nodes[reduction.args[1]].op == Op::constant);
}

}  // namespace singe
