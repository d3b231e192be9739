#include "program.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace fftconvert {
namespace {

constexpr uint32_t kFormat = 2;

void requireIntact(bool condition) {
  if (!condition) throw Error("the program is damaged");
}

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest(bytes) {}
  std::string_view rest;

  std::string_view readBytes(size_t size) {
    requireIntact(size <= rest.size());
    const auto bytes = rest.substr(0, size);
    rest.remove_prefix(size);
    return bytes;
  }

  template <class T = int64_t> T readInteger() {
    T value;
    std::memcpy(&value, readBytes(sizeof value).data(), sizeof value);
    return value;
  }

  size_t readIndex(size_t limit) {
    const auto value = readInteger<uint64_t>();
    requireIntact(value < limit);
    return value;
  }

  std::string readString() { return std::string(readBytes(readInteger<uint64_t>())); }

  template <class ReadItem> auto readList(ReadItem readItem) {
    std::vector<decltype(readItem())> items;
    for (auto count = readInteger<uint64_t>(); count; --count) items.push_back(readItem());
    return items;
  }

  std::vector<Slot> readSlots(const Program& program) {
    return readList([&] { return readSlot(program); });
  }
  Slot readSlot(const Program& program) { return readIndex(program.formulas.size()); }
};

// The items of a braced list are evaluated in order, which is the order of the bytes.
Operand readTensor(Reader& in, const Program& program) {
  Operand tensor{int32_t(in.readIndex(64)), in.readIndex(4097), in.readSlots(program)};
  requireIntact(tensor.alignment && tensor.shape.size() <= kMaxRank);
  return tensor;
}

Step readStep(Reader& in, const Program& program, size_t kernels) {
  Step step{};
  step.isCufft = in.readIndex(2);
  if (step.isCufft) {
    step.cufftType = int32_t(in.readInteger());
    step.direction = int32_t(in.readInteger());
  } else {
    step.kernel = in.readIndex(kernels);
  }
  step.count = in.readSlot(program);
  const size_t buffers = program.tensors.size() + 1;
  step.pointers = in.readList([&] { return Pointer{in.readIndex(buffers), in.readSlot(program)}; });
  step.scalarsOrLengths = in.readSlots(program);
  const size_t rank = step.scalarsOrLengths.size();
  requireIntact(!step.isCufft || (step.pointers.size() == 2 && rank >= 1 && rank <= 3));
  return step;
}

Binary readBinary(Reader& in, const Program& program) {
  Binary binary{in.readInteger(), in.readList([&] { return in.readInteger(); }), in.readInteger(), {}, {}};
  const size_t blobs = program.blobs.size();
  binary.kernels = in.readList(
      [&] { return Kernel{in.readIndex(blobs), in.readIndex(blobs), in.readIndex(1025), in.readIndex(1 << 20)}; });
  binary.variants = in.readList([&] {
    return Variant{in.readSlot(program), in.readSlot(program),
                   in.readList([&] { return readStep(in, program, binary.kernels.size()); })};
  });
  return binary;
}

void checkOperands(const Program& program) {
  const size_t outputs = program.tensors.size() - program.inputCount;
  for (size_t slot = 0; slot < program.formulas.size(); ++slot) {
    const auto operation = program.formulas[slot].operation;
    const size_t a = program.formulas[slot].a, b = program.formulas[slot].b;
    if (operation < Opcode::kConstant) requireIntact(a < slot && b < slot);
    if (operation == Opcode::kInputExtent)
      requireIntact(a < program.inputCount && b < program.tensors[a].shape.size());
    if (operation == Opcode::kOutputExtent)
      requireIntact(a < outputs && b < program.tensors[program.inputCount + a].shape.size());
  }
}

// Division rounds toward negative infinity, as in Python, and x / 0 is 0.
int64_t applyOpcode(Opcode operation, int64_t a, int64_t b, bool& overflowed) {
  int64_t result = 0;
  switch (operation) {
    case Opcode::kSum: overflowed |= __builtin_add_overflow(a, b, &result); return result;
    case Opcode::kProd: overflowed |= __builtin_mul_overflow(a, b, &result); return result;
    case Opcode::kSub: overflowed |= __builtin_sub_overflow(a, b, &result); return result;
    case Opcode::kMax: return std::max(a, b);
    case Opcode::kMin: return std::min(a, b);
    case Opcode::kEqual: return a == b;
    case Opcode::kLess: return a < b;
    default:
      overflowed |= a == INT64_MIN;
      if (!b || overflowed) return 0;
      const bool inexact = a % b, negative = (a < 0) != (b < 0);
      return operation == Opcode::kFloorDiv ? a / b - (inexact && negative)
                                               : a / b + (inexact && !negative);
  }
}

}  // namespace

uint32_t computeCrc32(std::string_view bytes) {
  static const auto table = [] {
    std::array<uint32_t, 256> entries;
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t crc = byte;
      for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1) * 0xedb88320u;
      entries[byte] = crc;
    }
    return entries;
  }();
  uint32_t crc = ~0u;
  for (const unsigned char byte : bytes) crc = crc >> 8 ^ table[(crc ^ byte) & 0xff];
  return ~crc;
}

Program::Program(std::string_view bytes) {
  Reader in(bytes);
  requireIntact(in.readBytes(4) == "FFTP");
  const auto format = in.readInteger<uint32_t>(), checksum = in.readInteger<uint32_t>();
  if (format < 1 || format > kFormat)
    throw Error("the program has format " + std::to_string(format) + ", and this runtime reads 1 to " +
                std::to_string(kFormat) + "; update fftconvert");
  requireIntact(checksum == computeCrc32(in.rest));
  formulas = in.readList([&] {
    requireIntact(in.readInteger() == 3);
    return Formula{Opcode(in.readIndex(size_t(Opcode::kCount))), in.readInteger(), in.readInteger()};
  });
  blobs = in.readList([&] { return in.readString(); });
  tensors = in.readList([&] { return readTensor(in, *this); });
  inputCount = tensors.size();
  for (auto& output : in.readList([&] { return readTensor(in, *this); })) tensors.push_back(output);
  preconditions = in.readList([&] { return Precondition{in.readSlot(*this), in.readString()}; });
  ownWorkspace = in.readInteger();
  binaries = in.readList([&] { return readBinary(in, *this); });
  requireIntact(in.rest.empty());
  checkOperands(*this);
}

Error Program::makeShapeError(const std::string& reason, const Shapes& shapes) const {
  std::string message = reason + ", at";
  for (size_t i = 0; i < shapes.size(); ++i) {
    message += i == inputCount ? " -> [" : " [";
    for (size_t axis = 0; axis < std::min(shapes[i].rank, kMaxRank); ++axis)
      message += (axis ? ", " : "") + std::to_string(shapes[i].extents[axis]);
    message += "]";
  }
  return Error(message);
}

void Program::evaluate(const Shapes& shapes, int processors, Values& values) const {
  const auto sameRank = [](auto& shape, auto& tensor) { return shape.rank == tensor.shape.size(); };
  if (!std::equal(shapes.begin(), shapes.end(), tensors.begin(), tensors.end(), sameRank))
    throw makeShapeError("the program was compiled for other ranks", shapes);
  values.resize(formulas.size());
  bool overflowed = false;
  for (size_t slot = 0; slot < formulas.size(); ++slot) {
    const auto [operation, a, b] = formulas[slot];
    switch (operation) {
      case Opcode::kConstant: values[slot] = a; break;
      case Opcode::kInputExtent: values[slot] = shapes[a].extents[b]; break;
      case Opcode::kOutputExtent: values[slot] = shapes[inputCount + a].extents[b]; break;
      case Opcode::kProcessorCount: values[slot] = processors; break;
      default: values[slot] = applyOpcode(operation, values[a], values[b], overflowed);
    }
  }
  if (overflowed) throw makeShapeError("the shapes are too large", shapes);
}

void Program::evaluateChecked(const Shapes& shapes, int processors, Values& values) const {
  evaluate(shapes, processors, values);
  for (const auto& precondition : preconditions)
    if (!values[precondition.condition]) throw makeShapeError(precondition.message, shapes);
  for (size_t i = 0; i < tensors.size(); ++i)
    for (size_t axis = 0; axis < shapes[i].rank; ++axis)
      if (shapes[i].extents[axis] != values[tensors[i].shape[axis]])
        throw makeShapeError("the program was compiled for other shapes", shapes);
}

size_t Program::getWorkspaceBytes(const Shapes& largest) const {
  Values values;
  evaluate(largest, 1, values);
  int64_t maxBytes = 0;
  for (const auto& binary : binaries)
    for (const auto& variant : binary.variants) maxBytes = std::max(maxBytes, values[variant.workspace]);
  return ownWorkspace < 0 ? maxBytes : 0;
}

}  // namespace fftconvert
