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

class Writer {
 public:
  Writer(const Program& program, std::string_view name)
      : program_(program), count_(program.nodes.size()), estimated_(find_estimated(program)) {
    code_.imbue(std::locale::classic());
    code_ << "struct " << name << " {\n";
    define_functions();
  }

  // One element in, one element out.
  std::string scalar_program() {
    code_ << "  static SINGE_FN void run(";
    for (size_t i = 0; i < program_.inputs.size(); ++i) {
      code_ << traits(program_.inputs[i].dtype).device_type << " in" << i << ", ";
    }
    for (size_t o = 0; o < program_.outputs.size(); ++o) {
      code_ << (o ? ", " : "") << type_of(program_.outputs[o].node) << "& out" << o;
    }
    code_ << ") {\n";
    for (NodeId id = 0; id < count_; ++id) define(id);
    for (size_t o = 0; o < program_.outputs.size(); ++o) {
      code_ << "    out" << o << " = " << name_of(program_.outputs[o].node) << ";\n";
    }
    code_ << "  }\n};\n";
    return code_.str();
  }

  // A thread's lanes of its rows in, and out. Between one row reduction and the next there is a
  // loop over the rows, for what is the same all along each, and then one over the lanes.
  std::string row_program() {
    by_rows_ = true;
    code_ << "  static constexpr u32 kReductions = " << program_.reductions.size()
          << ", kCellBytes = " << row_cell_bytes(program_) << ";\n\n";
    code_ << "  template <class RowGroup, int kLanes>\n  static SINGE_FN void "
             "run(const RowGroup& group";
    for (size_t i = 0; i < program_.inputs.size(); ++i) {
      code_ << ", const Lanes<" << traits(program_.inputs[i].dtype).device_type << ", kLanes>& in"
            << i;
    }
    for (size_t o = 0; o < program_.outputs.size(); ++o) {
      code_ << ", " << type_of(program_.outputs[o].node) << " (&out" << o << ")[kLanes]";
    }
    code_ << ") {\n";

    const std::vector<int> depths = find_depths();
    for (int depth = 0, last = std::ranges::max(depths); depth <= last; ++depth) {
      std::vector<NodeId> of_rows, of_lanes;
      for (NodeId id = 0; id < count_; ++id) {
        if (depths[id] != depth || estimated_[id]) continue;
        if (program_.nodes[id].reduces()) {
          define_reduction(id);
        } else {
          code_ << "    " << type_of(id) << " v" << id
                << (varies(id) ? "[kLanes];\n" : "[RowGroup::kRows];\n");
          (varies(id) ? of_lanes : of_rows).push_back(id);
        }
      }
      open_loop("RowGroup::kRows", of_rows);
      code_ << "    }\n";
      open_loop("kLanes", of_lanes);
      for (size_t o = 0; depth == last && o < program_.outputs.size(); ++o) {
        code_ << "      out" << o << "[k] = " << name_of(program_.outputs[o].node) << ";\n";
      }
      code_ << "    }\n";
    }
    code_ << "  }\n};\n";
    return code_.str();
  }

 private:
  std::string_view type_of(NodeId id) const { return traits(program_.nodes[id].dtype).device_type; }

  std::string name_of(NodeId id) const {
    return std::string("v")
        .append(std::to_string(id))
        .append(!by_rows_    ? ""
                : varies(id) ? "[k]"
                             : "[k % RowGroup::kRows]");
  }

  bool varies(NodeId id) const { return program_.extents[id] == Extent::kElement; }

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

  // For each node, the reductions that must come before it, one after another.
  std::vector<int> find_depths() const {
    std::vector<int> depths(count_);
    for (NodeId id = 0; id < count_; ++id) {
      const Node& node = program_.nodes[id];
      for (const NodeId argument : node.arguments())
        depths[id] = std::max(depths[id], depths[argument] + node.reduces());
    }
    return depths;
  }

  void open_loop(std::string_view count, const std::vector<NodeId>& nodes) {
    code_ << "#pragma unroll\n    for (int k = 0; k < " << count << "; ++k) {\n";
    for (const NodeId id : nodes) define(id);
  }

  void define_reduction(NodeId id) {
    const Node& node = program_.nodes[id];
    const double order = node.op == Op::norm ? constant_value(program_.nodes[node.args[1]]) : 0;
    code_ << "    const auto v" << id << " = group.template reduce<" << reductions_++ << ", "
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
    if (estimated_[id]) return;
    const Node& node = program_.nodes[id];
    by_rows_ ? code_ << "      " : code_ << "    const " << type_of(id) << " ";
    code_ << name_of(id) << " = ";
    if (node.op == Op::input) {
      code_ << "in" << node.payload << (by_rows_ ? "[k]" : "");
    } else if (node.op == Op::constant) {
      write_constant(node);
    } else if (node.op == Op::cast && estimated_[node.args[0]]) {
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
  const NodeId count_;
  const std::vector<bool> estimated_;
  bool by_rows_ = false;
  int reductions_ = 0;
  std::ostringstream code_;
};

}  // namespace

std::string device_code(const Program& program, std::string_view name, bool by_rows) {
  Writer writer(program, name);
  return by_rows ? writer.row_program() : writer.scalar_program();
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
