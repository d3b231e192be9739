// The launcher as TensorRT's IPluginV3. These interfaces have one layout in TensorRT 10, 11 and RTX.
// The logger finder's changed, so it is never called; registration.cpp handles the registry's.
#include <NvInferRuntime.h>

#include <algorithm>
#include <cstring>
#include <optional>

#include "launcher.h"
#include "registration.h"

namespace fftconvert {
namespace {

using namespace nvinfer1;

constexpr const char *kName = "CompiledProgram", *kVersion = "1", *kNamespace = "fftconvert";
constexpr const char* kField = "program";

// `getDims` returns the Dims of one of TensorRT's tensor descriptions.
template <class Description, class GetDims>
void collectShapes(Shapes& shapes, const Description* in, int inputs, const Description* out, int outputs,
            GetDims getDims) {
  shapes.resize(inputs + outputs);
  for (int i = 0; i < inputs + outputs; ++i) {
    const Dims& dims = getDims(i < inputs ? in[i] : out[i - inputs]);
    shapes[i].rank = dims.nbDims;
    std::copy_n(dims.d, kMaxRank, shapes[i].extents);
  }
}

struct Node {
  Node(const char* name, std::string_view bytes) : name(name), bytes(bytes), shared(bytes) {}
  const std::string name, bytes;
  SharedProgram shared;
  const PluginField field{kField, bytes.data(), PluginFieldType::kINT8, int32_t(bytes.size())};
  const PluginFieldCollection fields{1, &field};
};

class Plugin : public IPluginV3, IPluginV3OneCore, IPluginV3OneBuild, IPluginV3OneRuntime {
 public:
  explicit Plugin(std::shared_ptr<Node> node)
      : node_(node), program_(node->shared.program), shapes_(program_.tensors.size()) {}

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }

  Plugin* clone() noexcept override {
    Plugin* copy = nullptr;
    catchErrors(node_->name, [&] { copy = new Plugin(node_); });
    return copy;
  }

  const char* getPluginName() const noexcept override { return kName; }
  const char* getPluginVersion() const noexcept override { return kVersion; }
  const char* getPluginNamespace() const noexcept override { return kNamespace; }
  int32_t getNbOutputs() const noexcept override { return program_.tensors.size() - program_.inputCount; }
  const PluginFieldCollection* getFieldsToSerialize() noexcept override { return &node_->fields; }

  int32_t getOutputDataTypes(DataType* types, int32_t outputs, const DataType*,
                             int32_t) const noexcept override {
    for (int i = 0; i < std::min(outputs, getNbOutputs()); ++i)
      types[i] = DataType(program_.tensors[program_.inputCount + i].dtype);
    return 0;
  }

  bool supportsFormatCombination(int32_t index, const DynamicPluginTensorDesc* tensors, int32_t,
                                 int32_t) noexcept override {
    return size_t(index) < program_.tensors.size() && tensors[index].desc.format == TensorFormat::kLINEAR &&
           tensors[index].desc.type == DataType(program_.tensors[index].dtype);
  }

  int32_t getOutputShapes(const DimsExprs* in, int32_t inputs, const DimsExprs* shapeInputs,
                          int32_t shapeInputCount, DimsExprs* out, int32_t outputs,
                          IExprBuilder& builder) noexcept override {
    return catchErrors(node_->name, [&] {
      bool fits = size_t(inputs) == program_.inputCount && outputs == getNbOutputs();
      for (int i = 0; fits && i < inputs; ++i)
        fits = size_t(in[i].nbDims) == program_.tensors[i].shape.size();
      if (!fits) throw Error("the program was compiled for other ranks");
      // Operands precede their users: a backward pass marks the needed slots, a forward pass builds them.
      const auto& formulas = program_.formulas;
      std::vector<bool> needed(formulas.size());
      for (int i = 0; i < outputs; ++i)
        for (const Slot slot : program_.tensors[inputs + i].shape) needed[slot] = true;
      for (size_t slot = formulas.size(); slot--;)
        if (needed[slot] && formulas[slot].operation < Opcode::kConstant)
          needed[formulas[slot].a] = needed[formulas[slot].b] = true;
      std::vector<const IDimensionExpr*> built(formulas.size());
      for (size_t slot = 0; slot < formulas.size(); ++slot) {
        if (!needed[slot]) continue;
        const auto [operation, a, b] = formulas[slot];
        if (operation < Opcode::kConstant)
          built[slot] = builder.operation(DimensionOperation(operation), *built[a], *built[b]);
        if (operation == Opcode::kConstant) built[slot] = builder.constant(a);
        if (operation == Opcode::kInputExtent) built[slot] = in[a].d[b];
        if (operation == Opcode::kOutputExtent && shapeInputCount && shapeInputs[0].nbDims > 0)
          built[slot] = shapeInputs[0].d[0];
        if (!built[slot]) throw Error("the node lacks the shape input that its output's shape depends on");
      }
      for (int i = 0; i < outputs; ++i) {
        out[i].nbDims = 0;
        for (const Slot slot : program_.tensors[inputs + i].shape) out[i].d[out[i].nbDims++] = built[slot];
      }
    });
  }

  // getWorkspaceSize cannot report an error, so the same computation is validated here.
  int32_t configurePlugin(const DynamicPluginTensorDesc* in, int32_t inputs,
                          const DynamicPluginTensorDesc* out, int32_t outputs) noexcept override {
    return catchErrors(node_->name, [&] { getWorkspaceBytes(in, inputs, out, outputs); });
  }

  size_t getWorkspaceSize(const DynamicPluginTensorDesc* in, int32_t inputs,
                          const DynamicPluginTensorDesc* out, int32_t outputs) const noexcept override {
    size_t bytes = 0;
    catchErrors(node_->name, [&] { bytes = getWorkspaceBytes(in, inputs, out, outputs); });
    return bytes;
  }

  IPluginV3* attachToContext(IPluginResourceContext*) noexcept override {
    std::unique_ptr<Plugin> attached(clone());
    const bool failed = !attached || catchErrors(node_->name, [&] { attached->getLauncher(); });
    return failed ? nullptr : attached.release();
  }

  int32_t onShapeChange(const PluginTensorDesc* in, int32_t inputs, const PluginTensorDesc* out,
                        int32_t outputs) noexcept override {
    return catchErrors(node_->name, [&] {
      collectShapes(shapes_, in, inputs, out, outputs, [](auto& tensor) -> auto& { return tensor.dims; });
      getLauncher().setShapes(shapes_);
    });
  }

  int32_t enqueue(const PluginTensorDesc*, const PluginTensorDesc*, const void* const* inputs,
                  void* const* outputs, void* workspace, cudaStream_t stream) noexcept override {
    return catchErrors(node_->name, [&] { getLauncher().enqueue(inputs, outputs, workspace, stream); });
  }

 private:
  size_t getWorkspaceBytes(const DynamicPluginTensorDesc* in, int inputs,
                        const DynamicPluginTensorDesc* out, int outputs) const {
    Shapes largest;
    collectShapes(largest, in, inputs, out, outputs, [](auto& tensor) -> auto& { return tensor.max; });
    return program_.getWorkspaceBytes(largest);
  }

  // Created on first use: a plugin that only builds an engine must not need a GPU.
  Launcher& getLauncher() {
    if (!launcher_) launcher_.emplace(std::shared_ptr<SharedProgram>(node_, &node_->shared));
    return *launcher_;
  }

  std::shared_ptr<Node> node_;
  const Program& program_;
  Shapes shapes_;
  std::optional<Launcher> launcher_;
};

class Creator : public IPluginCreatorV3One {
 public:
  const char* getPluginName() const noexcept override { return kName; }
  const char* getPluginVersion() const noexcept override { return kVersion; }
  const char* getPluginNamespace() const noexcept override { return kNamespace; }
  const PluginFieldCollection* getFieldNames() noexcept override { return &fields_; }

  IPluginV3* createPlugin(const char* name, const PluginFieldCollection* fields,
                          TensorRTPhase) noexcept override {
    Plugin* plugin = nullptr;
    name = name ? name : kName;
    catchErrors(name, [&] {
      std::string_view bytes;
      for (int i = 0; fields && i < fields->nbFields; ++i) {
        const PluginField& field = fields->fields[i];
        if (field.name && !std::strcmp(field.name, kField) && field.data && field.length > 0)
          bytes = {static_cast<const char*>(field.data), size_t(field.length)};
      }
      plugin = new Plugin(std::make_shared<Node>(name, bytes));
    });
    return plugin;
  }

 private:
  const PluginField field_{kField, nullptr, PluginFieldType::kINT8};
  const PluginFieldCollection fields_{1, &field_};
};

// Never destroyed, since a registry keeps its address until the process exits.
Creator& getCreator() {
  static Creator* const creator = new Creator;
  return *creator;
}

// Triton, onnxruntime and trtexec's --staticPlugins only open the library.
__attribute__((constructor)) void registerOnLoad() { registerGlobally(getCreator()); }

}  // namespace
}  // namespace fftconvert

extern "C" __attribute__((visibility("default"))) void setLoggerFinder(nvinfer1::ILoggerFinder*) {}

extern "C" __attribute__((visibility("default"))) nvinfer1::IPluginCreatorInterface* const* getCreators(
    int32_t& count) {
  static nvinfer1::IPluginCreatorInterface* const creators[] = {&fftconvert::getCreator()};
  // The caller registers the creator, and IPluginRegistry::loadLibrary fails if that was done before.
  fftconvert::deregisterGlobally(fftconvert::getCreator());
  count = 1;
  return creators;
}
