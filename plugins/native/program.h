// A compiled node. fftconvert_plugins/runtime/program.py defines the format and these records.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace fftconvert {

using Error = std::runtime_error;
using Slot = size_t;
using Values = std::vector<int64_t>;  // One for each slot.
constexpr size_t kMaxRank = 8;

enum class Opcode {
  kSum, kProd, kMax, kMin, kSub, kEqual, kLess, kFloorDiv, kCeilDiv,  // As DimensionOperation.
  kConstant, kInputExtent, kOutputExtent, kProcessorCount, kCount
};

struct Formula { Opcode operation; int64_t a, b; };
struct Operand { int32_t dtype; size_t alignment; std::vector<Slot> shape; };
struct Precondition { Slot condition; std::string message; };
struct Kernel { size_t image, table, threads, sharedBytes; };
struct Pointer { size_t buffer; Slot offset; };

struct Step {
  bool isCufft;
  size_t kernel;                // Of a launch.
  int32_t cufftType, direction;  // Of a cuFFT call.
  Slot count;                   // Blocks, or cuFFT's batch.
  std::vector<Pointer> pointers;
  std::vector<Slot> scalarsOrLengths;
};

struct Variant { Slot guard, workspace; std::vector<Step> steps; };

struct Binary {
  int64_t architecture;
  std::vector<int64_t> compatibleArchitectures;
  int64_t minDriverVersion;
  std::vector<Kernel> kernels;
  std::vector<Variant> variants;
};

struct Shape { size_t rank; int64_t extents[kMaxRank]; };
using Shapes = std::vector<Shape>;  // Those of the inputs, then those of the outputs.

struct Program {
  std::vector<Formula> formulas;
  std::vector<std::string> blobs;
  std::vector<Operand> tensors;  // The inputs, then the outputs.
  size_t inputCount;
  std::vector<Precondition> preconditions;
  int64_t ownWorkspace;
  std::vector<Binary> binaries;

  // Checks every index in the bytes, so that no later access is out of bounds.
  explicit Program(std::string_view bytes);

  // Throws unless the node can run on these shapes. `values` is reused, to avoid an allocation.
  void evaluateChecked(const Shapes& shapes, int processors, Values& values) const;
  // The workspace to request from TensorRT for a profile's `largest` shapes.
  size_t getWorkspaceBytes(const Shapes& largest) const;
  Error makeShapeError(const std::string& reason, const Shapes& shapes) const;

 private:
  void evaluate(const Shapes& shapes, int processors, Values& values) const;
};

uint32_t computeCrc32(std::string_view bytes);

}  // namespace fftconvert
