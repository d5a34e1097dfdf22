#include "program/device_code.h"

#include <sstream>
#include <utility>

namespace singe {

std::string device_code(const Program& program) {
  std::ostringstream code;
  code.imbue(std::locale::classic());
  const auto type_of = [&](NodeId id) { return traits(program.nodes[id].dtype).device_type; };

  code << "struct Program {\n  static SINGE_FN void run(";
  for (size_t i = 0; i < program.inputs.size(); ++i) {
    code << traits(program.inputs[i].dtype).device_type << " in" << i << ", ";
  }
  for (size_t o = 0; o < program.outputs.size(); ++o) {
    code << (o ? ", " : "") << type_of(program.outputs[o].node) << "& out" << o;
  }
  code << ") {\n";

  for (NodeId id = 0; id < NodeId(program.nodes.size()); ++id) {
    const Node& node = program.nodes[id];
    code << "    const " << type_of(id) << " v" << id << " = ";
    if (node.op == Op::input) {
      code << "in" << node.payload;
    } else if (node.op == Op::constant) {
      // By its bits, which is exact and needs no spelling for infinity or NaN.
      code << (node.dtype == DType::F64 ? "bit_cast<f64>" : type_of(id)) << "(0x" << std::hex
           << node.payload << std::dec << "ull)";
    } else if (node.op == Op::cast) {
      code << "convert<" << type_of(id) << ">(v" << node.args[0] << ")";
    } else {
      code << "op::" << traits(node.op).name;
      const char* separator = "(";
      for (const NodeId argument : node.arguments()) {
        code << std::exchange(separator, ", ") << "v" << argument;
      }
      code << ")";
    }
    code << ";\n";
  }

  for (size_t o = 0; o < program.outputs.size(); ++o) {
    code << "    out" << o << " = v" << program.outputs[o].node << ";\n";
  }
  code << "  }\n};\n";
  return code.str();
}

}  // namespace singe
