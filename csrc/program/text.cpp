#include "program/text.h"

#include <bit>
#include <charconv>

namespace singe {
namespace {

std::string real_text(double number) {
  char digits[32];
  return {digits, std::to_chars(digits, std::end(digits), number).ptr};
}

std::string dims_text(DimMask dims) {
  std::string text;
  for (int dim = -64; dim < 0; ++dim) {
    if (dims >> (-1 - dim) & 1) text.append(text.empty() ? "" : " ").append(std::to_string(dim));
  }
  return text;
}

}  // namespace

std::string to_text(const Program& program) {
  std::string text;
  const auto line = [&](std::initializer_list<std::string_view> words) {
    for (const std::string_view word : words) {
      if (!word.empty()) text.append(word).push_back(' ');
    }
    text.back() = '\n';
  };
  const auto name_of = [](size_t number) {
    return std::string("%").append(std::to_string(number));
  };
  // Every conversion is spelled out, so the default float must leave numbers as they are.
  line({kFormatName, std::to_string(kFormatVersion), traits(DType::F64).name});

  size_t defined = 0;
  for (const ProgramInput& input : program.inputs) {
    line({name_of(defined++), "=", kKindNames[static_cast<int>(input.kind)],
          input.kind == Kind::iota ? dims_text(input.dim) : traits(input.dtype).name});
  }
  std::vector<std::string> names;
  for (const Node& node : program.nodes) {
    names.push_back(name_of(node.op == Op::input ? node.payload : defined++));
    if (node.op == Op::input) continue;
    std::array<std::string, 3> words;
    for (int a = 0; a < traits(node.op).arity; ++a) words[a] = names[node.args[a]];
    if (node.op == Op::cast) words[1] = traits(node.dtype).name;
    if (node.op == Op::constant) {
      words[0] = traits(node.dtype).name;
      words[1] = node.dtype == DType::F64 ? real_text(std::bit_cast<double>(node.payload))
                                          : std::to_string(int64_t(node.payload));
    }
    words[2] += dims_text(node.dims());
    line({names.back(), "=", traits(node.op).name, words[0], words[1], words[2]});
  }
  for (const ProgramOutput& output : program.outputs)
    line({"output", names[output.node], dims_text(output.squeezed)});
  return text;
}

}  // namespace singe
